"""`miniserve config`."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.output import progress
from miniserve.cli.output.config_file import Output, _write
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client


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
