"""`miniserve shutdown`."""

import contextlib
from typing import Annotated

import typer
from typer import Option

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
    names = ", ".join(client.status()["applications"]) or "nothing"
    if not yes:
        typer.confirm(f"Shut down {client.url}, which serves {names}?", abort=True)
    with contextlib.suppress(UnreachableError):  # It may end before its answer is out.
        client.send("POST", "shutdown")
    client.wait_until_down()
    print("miniserve has shut down.")
