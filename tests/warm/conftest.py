"""Applications that import made-up libraries, which are installed in a folder of their own."""

import json
import sys
import textwrap

import psutil
import pytest

from tests.support.apps import App
from tests.support.harness import Instance, wait_until

# Slow enough to be worth a template, and it records each import.
LIBRARY = """\
import os, time
with open({record!r}, "a") as _file:
    _file.write("imported\\n")
time.sleep({seconds})
"""


class WarmApp(App):
    """In its source and in that of its libraries, APP stands for its name."""

    @property
    def site(self):
        return self.instance.folder.parent / "site-packages"

    def install(self, source="", name="lib", seconds=0.6):
        record = str(self.instance.folder / f"{self.name}-{name}.record")
        text = LIBRARY.format(record=record, seconds=seconds) + textwrap.dedent(source)
        (self.site / f"{self.name}_{name}.py").write_text(text.replace("APP", self.name))

    def serve(
        self, top="import APP_lib", answer="None", init="pass", methods="", code=0, **options
    ):
        """Deploy a class that answers with its pid and the value of `answer`."""
        options = {"rollback_window_s": 0, **options}
        self.write(
            f"{textwrap.dedent(top)}\n\n"
            f"@serve.deployment(**{options!r})\n"
            "class Model:\n"
            "    async def __init__(self):\n"
            "        record('APP-constructed')\n"
            f"{textwrap.indent(textwrap.dedent(init), ' ' * 8)}\n"
            "    async def __call__(self):\n"
            f"        return [os.getpid(), {answer}]\n"
            f"{textwrap.indent(textwrap.dedent(methods), ' ' * 4)}\n"
            "app = Model.bind()\n"
        )
        return self.deploy(code=code)

    def value(self):
        _, value = json.loads(self.answer())
        return value

    def next_value(self):
        """The answer of a new replica, which takes the place of the only one."""
        self.replace_replica()
        return self.value()

    def replace_replica(self):
        (old,) = self.pids()
        self.value()  # A replica that dies before its first call is replaced only after a pause.
        psutil.Process(old).kill()
        wait_until(lambda: self.pids() not in ([], [old]))

    def warm_start(self):
        return self.deployment()["warm_start"]

    def templates(self, kind=None):
        nodes = self.instance.status()["nodes"].values()
        found = [one for node in nodes for one in node["templates"] if one["app"] == self.name]
        return [one for one in found if kind in (None, one["kind"])]

    def imports(self, name="lib"):
        return len(self.records(name))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("templates need Linux")
    folder = tmp_path_factory.mktemp("shared")
    (folder / "site-packages").mkdir()
    with Instance(folder) as made:
        made.env["PYTHONPATH"] = str(folder / "site-packages")
        yield made.start("--resources", '{"GPU": 2}')


@pytest.fixture
def app(shared):
    made = WarmApp(shared)
    yield made
    shared.admin(f"/api/serve/applications/{made.name}", "DELETE")
