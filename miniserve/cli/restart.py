"""`miniserve restart`: a rolling update to the same code."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import named_or_only_app
from miniserve.cli.output.progress import show_rollout
from miniserve.instance.client import Client


def restart(
    app: flags.OptionalApp = None,
    deployment: Annotated[str | None, Option("--deployment", help="Only this one.")] = None,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Replace the replicas with fresh ones of the same code, such as to load new weights.

    Example: miniserve restart default --deployment Ranker
    """
    client = Client.require(address)
    result = client.restart(named_or_only_app(client, app), deployment)
    show_rollout(client, result, no_wait=no_wait)
