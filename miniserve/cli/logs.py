"""`miniserve logs`: prints the output of replicas and of miniserve's own processes."""

import time
from collections.abc import Iterator
from itertools import chain
from typing import Annotated

from typer import Argument, Option

from miniserve.cli.inputs import flags, names
from miniserve.cli.output.records import print_records, stream_records
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import MAX_RECORDS, Client, Json

_DEFAULT_TAIL = 200
_FOLLOW_INTERVAL_S = 0.25
# A time before every log line. The route reads `after=0` as "the latest lines".
_BEFORE_ALL_LINES = 1


def logs(
    name: Annotated[str | None, Argument(help="An application, deployment or replica.")] = None,
    app: flags.AppFilter = None,
    deployment: flags.DeploymentFilter = None,
    replica: Annotated[
        str | None,
        Option("--replica", help=f"Only this one's, or: {', '.join(names.SYSTEM_PROCESSES)}."),
    ] = None,
    request: Annotated[
        str | None, Option("--request", metavar="ID", help="Search all kept logs for this request.")
    ] = None,
    tail: Annotated[
        int | None,
        Option("--tail", min=1, max=MAX_RECORDS, metavar="N", help="How many of the latest (200)."),
    ] = None,
    follow: flags.Follow = False,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """Print what replicas have logged or printed, on every node, dead replicas included.

    Example: miniserve logs Greeter --follow
    """
    client = Client.require(address)
    filters = names.select(client, name, app=app, deployment=deployment, replica=replica)
    if request is not None:
        filters["request"] = request
    if tail is None:
        tail = MAX_RECORDS if request else _DEFAULT_TAIL
    latest = client.get("logs", limit=tail, **filters)
    if not latest and filters.get("replica"):
        _check_process_exists(client, filters["replica"])
    if not latest and request and not follow:
        raise MiniserveError(
            f"no kept log line has the request id {request!r}. A line has the id if it was written "
            "with `logging` during the request, or if the handler raised."
        )

    if follow:
        new_lines = _follow(client, filters, latest, is_truncated=len(latest) == tail)
        stream_records(chain(latest, new_lines), _format_line, as_json=as_json)
    else:
        print_records(latest, _format_line, as_json=as_json)


def _check_process_exists(client: Client, name: str) -> None:
    if name in names.SYSTEM_PROCESSES:
        return
    replicas = names.live_replicas(client.status())
    if name not in replicas:
        raise MiniserveError(
            f"no replica {name!r} has left output. Now there are: {names.join_names(replicas)}."
        )


def _follow(
    client: Client, filters: dict[str, str], printed: list[Json], *, is_truncated: bool
) -> Iterator[Json]:
    """Yield the lines that come after `printed`. `is_truncated` means older ones were left out."""
    # The clocks of nodes differ, so each node is followed from its own last line.
    last_time_by_node = {line["node_id"]: line["time"] for line in printed}
    # A node with no printed line is followed from the point at which the printed lines begin.
    start_time = printed[0]["time"] if is_truncated else _BEFORE_ALL_LINES
    while True:
        time.sleep(_FOLLOW_INTERVAL_S)
        for node_id in client.status()["nodes"]:
            after = last_time_by_node.get(node_id, start_time)
            for line in client.get("logs", node=node_id, after=after, limit=MAX_RECORDS, **filters):
                last_time_by_node[node_id] = line["time"]
                yield line


def _format_line(line: Json) -> str:
    process = line["process"]
    if not line["deployment"]:  # A system process has the same name on every node.
        process += f"@{line['node_id']}"
    return f"{process}  {line['text']}"
