"""`miniserve rollback`: returns to an earlier deploy, or lists the deploys."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import named_or_only_app
from miniserve.cli.output.console import format_time
from miniserve.cli.output.progress import show_rollout
from miniserve.instance.client import Client


def rollback(
    app: flags.OptionalApp = None,
    to: Annotated[int | None, Option("--to", metavar="N", help="A deploy's number.")] = None,
    history: Annotated[bool, Option("--history", help="Only list the deploys.")] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Return to the version that served before, with the code as it was then.

    Example: miniserve rollback default
    """
    client = Client.require(address)
    app = named_or_only_app(client, app)
    if history:
        _print_history(client, app)
    else:
        result = client.rollback(app, to)
        show_rollout(client, result, no_wait=no_wait)


def _print_history(client: Client, app_name: str) -> None:
    # The events route refuses an unknown name, with a suggestion and the names that exist.
    client.get("events", app=app_name, limit=1)
    app = client.status()["applications"].get(app_name)
    if app is None:  # It was deleted, and its history with it.
        return
    for deploy in app["deploys"]:
        deployed_at = format_time(deploy["time"], "%Y-%m-%d %H:%M:%S")
        outcome = deploy["outcome"].replace("_", " ")
        print(f"{deploy['number']:>3}  {deployed_at}  {deploy['version']}  {outcome}")
