"""The commands that write config files."""

import os
import tempfile
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags
from miniserve.cli.inputs import submission as target
from miniserve.cli.output.config_file import Output, _write
from miniserve.exceptions import ConfigError
from miniserve.instance.client import Client
from miniserve.instance.launch import WorkerProcess


def build(
    targets: Annotated[list[str], Argument(metavar="MODULE:APP... [KEY=VALUE]...")],
    app_dir: flags.AppDir = None,
    output: Output = None,
) -> None:
    """Write a config file for these applications, with the options that their code sets.

    Example: miniserve build hello:app -o serve.yaml
    """
    pairs = [word for word in targets if "=" in word]
    chosen = [target.read(word, pairs, app_dir) for word in targets if word not in pairs]
    if not chosen or any(one.file for one in chosen):
        raise ConfigError("build takes one or more import paths or Python files.")
    apps = [
        {"name": f"app{number}", "route_prefix": f"/app{number}" if len(chosen) > 1 else "/"}
        | one.config["applications"][0]
        for number, one in enumerate(chosen, 1)
    ]
    whole = target.Target({"applications": apps}, [path for one in chosen for path in one.folders])
    # A builder needs a worker, so this has an instance of its own for a moment.
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(MINISERVE_HOME=home, MINISERVE_ADDRESS="")
        node = WorkerProcess(proxy_location="Disabled", admin_port=0)
        try:
            node.wait_until_ready()
            built = whole.submit(Client.require(), "build")
        finally:
            node.kill()
    _write(built, output)
