"""`miniserve restart`."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.flags import App
from miniserve.cli.inputs.names import _only_app
from miniserve.cli.output.progress import _see_through
from miniserve.instance.client import Client


def restart(
    app: App = None,
    deployment: Annotated[str | None, Option("--deployment", help="Only this one.")] = None,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Replace the replicas with fresh ones of the same code, such as to load new weights.

    Example: miniserve restart default --deployment Ranker
    """
    client = Client.require(address)
    _see_through(
        client, client.alter(app or _only_app(client), "restart", deployment=deployment), no_wait
    )
