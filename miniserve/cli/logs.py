"""`miniserve events` and `miniserve logs`."""

import time
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.filter_flags import App, Deployment, Follow, Tail
from miniserve.cli.inputs.names import _MAX_LIMIT, _PROCESSES, _deployments, _resolve
from miniserve.cli.output.records import _show
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client, Json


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
