"""`miniserve events`."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.filter_flags import App, Deployment, Follow, Tail
from miniserve.cli.inputs.names import _resolve
from miniserve.cli.output.records import _show
from miniserve.instance.client import Client, Json
from miniserve.instance.events import EventFeed


def events(
    name: Annotated[str | None, Argument(help="An application or a deployment.")] = None,
    app: App = None,
    deployment: Deployment = None,
    tail: Tail = 200,
    follow: Follow = False,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """List scaling, update, health and node decisions, each with its reason.

    Example: miniserve events Greeter --follow
    """
    client = Client.require(address)
    wanted = _resolve(client, name) | flags.given(app=app, deployment=deployment)
    if "replica" in wanted:
        wanted["deployment"] = wanted.pop("replica").rpartition("-")[0] or name
    found = client.get("events", limit=tail, **wanted)

    def later() -> Iterator[Json]:
        return EventFeed(client, found[-1]["id"] if found else 0, **wanted).follow()

    def line(event: Json) -> str:
        subject = "/".join(filter(None, [event["app"], event["deployment"]]))
        return f"{event['kind']:6}  {subject}{': ' * bool(subject)}{event['message']}"

    _show(found, later() if follow else None, None if as_json else line)
