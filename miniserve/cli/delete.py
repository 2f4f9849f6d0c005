"""`miniserve delete`: removes one application from a running instance."""

from typing import Annotated

from typer import Argument, Option

from miniserve.cli.inputs import flags
from miniserve.cli.output.console import say
from miniserve.instance.client import Client
from miniserve.instance.waiting import is_being_deleted, wait_for_status


def delete(
    app: Annotated[str, Argument(metavar="APP")],
    # This command never asks. The flag is accepted for scripts that pass it, as to `shutdown`.
    yes: Annotated[bool, Option("--yes", "-y", hidden=True)] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Drain an application and remove it, with its history.

    Example: miniserve delete default
    """
    client = Client.require(address)
    client.delete(app)
    if no_wait:
        say(f"{app}: being deleted")
        return
    wait_for_status(client, lambda status: not is_being_deleted(status, app))
    say(f"{app}: deleted")
