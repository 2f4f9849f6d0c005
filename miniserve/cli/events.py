"""`miniserve events`: prints the controller's decisions."""

from itertools import chain
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags, names
from miniserve.cli.output.console import event_subject
from miniserve.cli.output.records import print_records, stream_records
from miniserve.instance.client import Client, Json
from miniserve.instance.events import EventFeed


def events(
    name: Annotated[str | None, Argument(help="An application or a deployment.")] = None,
    app: flags.AppFilter = None,
    deployment: flags.DeploymentFilter = None,
    tail: flags.Tail = 200,
    follow: flags.Follow = False,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """List scaling, update, health and node decisions, each with its reason.

    Example: miniserve events Greeter --follow
    """
    client = Client.require(address)
    filters = names.without_replica(names.select(client, name, app=app, deployment=deployment))
    latest = client.get("events", limit=tail, **filters)
    if follow:
        last_id = max((event["id"] for event in latest), default=0)
        feed = EventFeed(client, last_id, **filters)
        stream_records(chain(latest, feed.follow()), _format_event, as_json=as_json)
    else:
        print_records(latest, _format_event, as_json=as_json)


def _format_event(event: Json) -> str:
    text = event["message"]
    subject = event_subject(event)
    if subject:
        text = f"{subject}: {text}"
    return f"{event['kind']:6}  {text}"
