"""`miniserve errors`: prints the exceptions of handlers, grouped by where they were raised."""

import json
import textwrap
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags, names
from miniserve.cli.output.console import format_time, say
from miniserve.instance.client import Client

_SHOWN_REQUEST_IDS = 3
_TIME_PATTERN = "%m-%d %H:%M:%S"


def errors(
    name: Annotated[str | None, Argument(help="An application or a deployment.")] = None,
    app: flags.AppFilter = None,
    deployment: flags.DeploymentFilter = None,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """List what handlers have raised, with counts, request ids and the latest tracebacks.

    Example: miniserve errors Greeter
    """
    client = Client.require(address)
    filters = names.without_replica(names.select(client, name, app=app, deployment=deployment))
    groups = sorted(client.get("error-groups", **filters), key=lambda group: group["last_time"])
    if as_json:
        print(json.dumps(groups, indent=2))
        return
    if not groups:
        since = format_time(client.status()["controller_info"]["start_time_s"], _TIME_PATTERN)
        say(f"No handler has raised since the controller started, at {since}.")
    for group in groups:
        first = format_time(group["first_time"], _TIME_PATTERN)
        last = format_time(group["last_time"], _TIME_PATTERN)
        say(f"{group['app']}/{group['deployment']}  {group['count']:,} × {group['title']}")
        say(f"  at {group['place'] or 'an unknown place'}, from {first} to {last}")
        say(f"  latest requests: {' '.join(group['request_ids'][-_SHOWN_REQUEST_IDS:])}")
        say(textwrap.indent(group["traceback"], "    ") + "\n")
