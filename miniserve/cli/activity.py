"""`miniserve events` and `miniserve logs`."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Annotated

from typer import Argument, Option

from miniserve.cli import flags
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client, Json
from miniserve.instance.events import EventFeed
from miniserve.instance.terminal import escape_controls

_MAX_LIMIT = 10_000
_PROCESSES = ("proxy", "controller", "worker", "builder")

App = Annotated[str | None, Option("--app", "--name", help="Only this application's.")]
Deployment = Annotated[str | None, Option("--deployment", help="Only this deployment's.")]
Follow = Annotated[
    bool, Option("--follow", "-f", help="Go on until Ctrl-C. JSON is then one object a line.")
]
Tail = Annotated[
    int, Option("--tail", min=1, max=_MAX_LIMIT, metavar="N", help="How many of the latest.")
]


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


def logs(
    name: Annotated[str | None, Argument(help="An application, deployment or replica.")] = None,
    app: App = None,
    deployment: Deployment = None,
    replica: Annotated[
        str | None, Option("--replica", help=f"Only this one's, or: {', '.join(_PROCESSES)}.")
    ] = None,
    tail: Tail = 200,
    follow: Follow = False,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """Print what replicas have logged or printed, on every node, dead replicas included.

    Example: miniserve logs Greeter --follow
    """
    client = Client.require(address)
    wanted = _resolve(client, name) | flags.given(app=app, deployment=deployment, replica=replica)
    found = client.get("logs", limit=tail, **wanted)
    if not found and (replica := wanted.get("replica")) and replica not in _PROCESSES:
        alive = [
            it["replica_id"] for one in _deployments(client.status()) for it in one["replicas"]
        ]
        if replica not in alive:
            names = ", ".join(alive) or "none"
            raise MiniserveError(f"no replica {replica!r} has left output. Now there are: {names}.")

    def later() -> Iterator[Json]:
        # Clocks differ, so each node is followed from its own last line.
        first = found[0]["time"] if len(found) == tail else 1
        after = {line["node_id"]: line["time"] for line in found}
        while True:
            time.sleep(0.25)
            for node in client.status()["nodes"]:
                since = after.get(node, first)
                for line in client.get("logs", node=node, after=since, limit=_MAX_LIMIT, **wanted):
                    after[node] = line["time"]
                    yield line

    def line(one: Json) -> str:
        return f"{one['process']}{'' if one['deployment'] else '@' + one['node_id']}  {one['text']}"

    _show(found, later() if follow else None, None if as_json else line)


def _deployments(status: Json) -> list[Json]:
    return [one for app in status["applications"].values() for one in app["deployments"].values()]


def _resolve(client: Client, name: str | None) -> Json:
    """What kind of thing a bare name is. One that was deleted is still known by its events."""
    if name is None:
        return {}
    status, past = client.status(), client.get("events", limit=_MAX_LIMIT)
    live = {
        "app": list(status["applications"]),
        "deployment": sorted({one["name"] for one in _deployments(status)}),
    }
    for kind, names in live.items():
        if name in names or any(event[kind] == name for event in past):
            return {kind: name}
    if name in _PROCESSES or re.fullmatch(r".+-\d+", name):
        return {"replica": name}
    apps, deployments = (", ".join(names) or "none" for names in live.values())
    raise MiniserveError(
        f"nothing is named {name!r}. Applications: {apps}. Deployments: {deployments}."
    )


def _show(
    found: list[Json], later: Iterator[Json] | None, line: Callable[[Json], str] | None
) -> None:
    """Without `line`, as JSON."""
    if line is None and later is None:
        print(json.dumps(found, indent=2))
        return
    if not found and later is None:
        print("Nothing yet.", file=sys.stderr)
    for one in chain(found, later or ()):
        clock = time.strftime("%m-%d %H:%M:%S", time.localtime(one["time"]))
        print(escape_controls(f"{clock}  {line(one)}") if line else json.dumps(one))
