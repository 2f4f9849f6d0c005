"""Writes store-format-N.sql: the store of a real instance that was killed while it served.

Run it once for each new format, and leave the files of earlier formats as they are.
"""

import contextlib
import re
import sqlite3
import tempfile
from pathlib import Path

from miniserve.controller.store import FORMAT
from tests.controller.test_store import FIXTURES, kill_everything
from tests.support.harness import ROOT, Instance

SOURCE = """\
import os
import miniserve as serve

@serve.deployment(num_replicas=2)
class Greeter:
    def reconfigure(self, config):
        self.greeting = config["greeting"]

    def greet(self, name):
        return f"{self.greeting}, {name}{os.environ['MARK']} (EDITION)"

@serve.deployment(autoscaling_config={"max_replicas": 2})
class Front:
    def __init__(self, greeter, name):
        assert "EDITION" != "broken"
        self.greeter, self.name = greeter, name

    async def __call__(self):
        return await self.greeter.greet.remote(self.name)

def build(args):
    return Front.bind(Greeter.bind(), args["name"])
"""
CONFIG = """
http_options: {request_timeout_s: 30}
applications:
  - name: greet
    route_prefix: /greet
    import_path: greet:build
    args: {name: world}
    runtime_env: {env_vars: {MARK: "!"}}
    deployments: [{name: Greeter, user_config: {greeting: Hello}}]
"""


def main():
    with tempfile.TemporaryDirectory() as folder, Instance(Path(folder)) as instance:
        instance.start("--resources", '{"CPU": 2, "memory": 1000000000}')
        instance.write("serve.yaml", CONFIG)
        for edition in ("first", "second", "broken"):
            (instance.folder / "greet.py").write_text(SOURCE.replace("EDITION", edition))
            instance.cli("deploy", "serve.yaml", code=int(edition == "broken"))
        kill_everything(instance)
        with contextlib.closing(sqlite3.connect(instance.home / "state.db")) as db:
            text = "\n".join([*db.iterdump(), f"PRAGMA user_version = {FORMAT};\n"])
    text = text.replace(folder, "/srv/example").replace(str(ROOT), "/srv/example")
    text = re.sub(r'"socket":"[^"]*/', '"socket":"/srv/example/sockets/', text)
    (FIXTURES / f"store-format-{FORMAT}.sql").write_text(text)


if __name__ == "__main__":
    main()
