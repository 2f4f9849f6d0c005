"""`miniserve status`: prints the state of an instance, once or repeatedly."""

import json
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.names import check_app_exists
from miniserve.instance.client import Client, Json

_WATCH_INTERVAL_S = 1


def status(
    name: flags.OnlyApp = None,
    watch: Annotated[
        bool, Option("--watch", "-w", help="Again each second, until Ctrl-C.")
    ] = False,
    replicas: Annotated[
        bool, Option("--replicas", "-r", help="Each replica's memory, CPU and requests too.")
    ] = False,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """Show every application's replicas and traffic, and why the count is what it is.

    Example: miniserve status --watch
    """
    client = Client.require(address)
    first = client.status()
    if name is not None:
        check_app_exists(first, name)
    statuses: Iterable[Json] = [first]
    if watch:
        statuses = _poll(client, first)
    if name is not None:
        statuses = (_with_only_app(latest, name) for latest in statuses)

    if as_json:
        for latest in statuses:
            print(json.dumps(latest, indent=None if watch else 2))
    else:
        _print_tables(client, statuses, watch, replicas)


def _poll(client: Client, first: Json) -> Iterator[Json]:
    yield first
    while True:
        time.sleep(_WATCH_INTERVAL_S)
        yield client.status()


def _with_only_app(status: Json, app_name: str) -> Json:
    apps = {name: app for name, app in status["applications"].items() if name == app_name}
    return status | {"applications": apps}


def _print_tables(client: Client, statuses: Iterable[Json], watch: bool, replicas: bool) -> None:
    from rich.console import Console
    from rich.live import Live

    from miniserve.cli.output.status_table import render_status

    pages = (render_status(client, status, replicas) for status in statuses)
    if not sys.stdout.isatty():
        for page in pages:
            print(page.plain_text(), end="\n\n" if watch else "\n")
    elif watch:
        with Live(auto_refresh=False) as live:
            for page in pages:
                live.update(page, refresh=True)
    else:
        Console().print(next(pages))
