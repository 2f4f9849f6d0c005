"""`miniserve shutdown`: stops a running instance."""

import contextlib
from typing import Annotated

from typer import Option, confirm

from miniserve.cli.inputs import flags
from miniserve.instance.client import Client, UnreachableError


def shutdown(
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    address: flags.Address = None,
) -> None:
    """Drain and stop the instance, with all its nodes. `start` brings its applications back.

    Example: miniserve shutdown -y
    """
    client = Client.require(address)
    app_names = ", ".join(client.status()["applications"]) or "nothing"
    if not yes:
        confirm(f"Shut down {client.url}, which serves {app_names}?", abort=True)
    with contextlib.suppress(UnreachableError):  # The instance may end before it has answered.
        client.send("POST", "shutdown")
    client.wait_until_down()
    print("miniserve has shut down.")
