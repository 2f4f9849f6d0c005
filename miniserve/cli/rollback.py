"""`miniserve rollback`: returns to an earlier deploy, or lists the deploys."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import named_or_only_app
from miniserve.cli.output.console import format_time
from miniserve.cli.output.progress import show_rollout
from miniserve.instance.client import Client, Json
from miniserve.instance.terminal import escape_controls


def rollback(
    app: flags.OptionalApp = None,
    to: Annotated[int | None, Option("--to", metavar="N", help="A deploy's number.")] = None,
    history: Annotated[bool, Option("--history", help="Only list the deploys.")] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Return to the version that served before, with the code as it was then.

    A second rollback goes further back. Only --to returns to a version that was left this way.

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
    outcome_width = max(len(_outcome(deploy)) for deploy in app["deploys"])
    for deploy in app["deploys"]:
        columns = [
            f"{deploy['number']:>3}",
            format_time(deploy["time"], "%Y-%m-%d %H:%M:%S"),
            deploy["version"],
            _outcome(deploy).ljust(outcome_width),
            *_remarks(deploy),
        ]
        print("  ".join(columns).rstrip())


# A head of an earlier release sends none of the fields that are read with `get`.


def _outcome(deploy: Json) -> str:
    if deploy.get("rolled_back_by"):
        return "rolled back by hand"
    outcome: str = deploy["outcome"]
    return outcome.replace("_", " ")


def _remarks(deploy: Json) -> list[str]:
    """The deploy's git commit and description, as plain text that stays on one line."""
    remarks = []
    if deploy.get("git_commit"):
        remarks.append(f"git {deploy['git_commit']}")
    if deploy.get("returns_to"):
        remarks.append(f"(rollback to {deploy['returns_to']})")
    if deploy.get("description"):
        remarks.append(deploy["description"])
    return [" ".join(escape_controls(remark).split()) for remark in remarks]
