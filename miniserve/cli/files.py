"""The commands that write config files."""

import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from miniserve.cli import flags, progress, target
from miniserve.exceptions import ConfigError, MiniserveError
from miniserve.instance.client import Client, Json
from miniserve.instance.launch import WorkerProcess

Output = Annotated[
    Path | None, Option("--output-path", "-o", metavar="FILE", help="In place of stdout.")
]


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


def config(
    name: Annotated[str | None, Option("--name", "-n", help="Only this application.")] = None,
    output: Output = None,
    address: flags.Address = None,
) -> None:
    """Write the config that is running, as a file that deploys again unchanged. It has env_vars.

    Example: miniserve config -o serve.yaml
    """
    client = Client.require(address)
    running, names = client.get("config"), list(client.status()["applications"])
    if name and name not in names:
        raise MiniserveError(
            f"there is no application {name!r}. There are: {', '.join(names) or 'none'}."
        )
    apps = running["applications"] = [
        app for app in running["applications"] if name in (None, app["name"])
    ]
    for left_out in {*([name] if name else names)} - {app["name"] for app in apps}:
        progress.warn(f"{left_out} came from serve.run, so it has no config.")
    _write(running, output)


def _write(values: Json, output: Path | None) -> None:
    from miniserve.config.yaml_file import dump

    if output is None:
        sys.stdout.write(dump(values))
        return
    try:
        output.write_text(dump(values), encoding="utf-8")
    except OSError as error:
        raise MiniserveError(f"cannot write {output}: {error.strerror}.") from None
