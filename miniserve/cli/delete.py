"""`miniserve delete`."""

from typing import Annotated

from typer import Argument, Option

from miniserve.cli.inputs import flags
from miniserve.cli.output import progress
from miniserve.instance.client import Client
from miniserve.instance.waiting import is_being_deleted, wait_for_status


def delete(
    app: Annotated[str, Argument(metavar="APP")],
    yes: Annotated[bool, Option("--yes", "-y", hidden=True)] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Drain an application and remove it, with its history.

    Example: miniserve delete default
    """
    client = Client.require(address)
    client.delete(app)
    if not no_wait:
        wait_for_status(client, lambda status: not is_being_deleted(status, app))
    progress.say(f"{app}: {'being ' if no_wait else ''}deleted")
