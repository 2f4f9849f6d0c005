"""`miniserve slowest`: prints where the slowest recent requests spent their time."""

import json
from typing import Annotated

from typer import Argument, Option

from miniserve.cli.inputs import flags, names
from miniserve.cli.output.console import format_duration, format_time, say, say_on_stderr
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client, Json
from miniserve.instance.terminal import escape_controls

_HEADINGS = ["CALL", "REPLICA", "STATUS", "BEGAN", "WAITED", "RAN", "ITSELF"]


def slowest(
    name: Annotated[str | None, Argument(help="An application or a deployment.")] = None,
    app: flags.AppFilter = None,
    deployment: flags.DeploymentFilter = None,
    request: Annotated[str | None, Option(metavar="ID", help="Only this request.")] = None,
    limit: Annotated[int, Option(min=1, max=1000, metavar="N", help="How many.")] = 5,
    since: Annotated[float, Option(min=1, metavar="SECONDS", help="How far back.")] = 900,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """Show the slowest recent requests, with the time that each waited and ran in each deployment.

    Example: miniserve slowest Greeter
    """
    client = Client.require(address)
    filters = names.without_replica(names.select(client, name, app=app, deployment=deployment))
    filters |= flags.without_none(request=request)
    requests = client.get("slowest", limit=limit, seconds=since, **filters)
    if request is not None and not requests:
        raise MiniserveError(f"request {request!r} is not among the slowest recent requests.")
    if as_json:
        print(json.dumps(requests, indent=2))
        return
    if not requests:
        say_on_stderr("No request has ended lately.")
    for one in requests:
        _print_request(one)


def _print_request(request: Json) -> None:
    from rich.text import Text

    from miniserve.tools.table import align_columns

    app = request["steps"][0]["app"]
    latency = format_duration(request["latency_s"])
    say(f"{latency}  {app}  {format_time(request['time'])}  request {request['request_id']}")
    rows = [_HEADINGS, *(_row(step, app) for step in request["steps"])]
    cells = [[Text(escape_controls(cell)) for cell in row] for row in rows]
    for line in align_columns(cells, left_aligned=range(2)):
        print(f"  {line.plain.rstrip()}")
    print()


def _row(step: Json, request_app: str) -> list[str]:
    call = f"{step['deployment']} {step['name']}"
    if step["batch_size"]:
        call = f"batch of {step['batch_size']} in {step['name']}"
    elif step["app"] != request_app:
        call = f"{step['app']}/{call}"
    times = [format_duration(step[field]) for field in ("began_s", "wait_s", "run_s", "own_s")]
    return ["  " * step["depth"] + call, step["replica_id"] or "-", str(step["status"]), *times]
