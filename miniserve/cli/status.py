"""`miniserve status` and `miniserve dashboard`."""

import json
import sys
import time
from collections.abc import Callable
from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.exceptions import MiniserveError
from miniserve.instance.client import Client, Json


def status(
    name: Annotated[str | None, Option("--name", "-n", help="Only this application.")] = None,
    watch: Annotated[
        bool, Option("--watch", "-w", help="Again each second, until Ctrl-C.")
    ] = False,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """Show every application's replicas and traffic, and why the count is what it is.

    Example: miniserve status --watch
    """
    client = Client.require(address)
    found = client.status()
    if name is not None and name not in found["applications"]:
        known = ", ".join(found["applications"]) or "none"
        raise MiniserveError(f"there is no application {name!r}. There are: {known}.")

    def repeat(show: Callable[[Json], object]) -> None:
        latest = found
        while True:
            apps = {key: app for key, app in latest["applications"].items() if name in (None, key)}
            show(latest | {"applications": apps})
            if not watch:
                return
            time.sleep(1)
            latest = client.status()

    if as_json:
        repeat(lambda latest: print(json.dumps(latest, indent=None if watch else 2)))
        return
    from rich.console import Console
    from rich.live import Live

    from miniserve.cli.output.status_table import render

    if not sys.stdout.isatty():
        end = "\n\n" if watch else "\n"
        repeat(lambda latest: print(*render(client, latest), sep="\n", end=end))
    elif watch:
        with Live(auto_refresh=False) as live:
            repeat(lambda latest: live.update(render(client, latest), refresh=True))
    else:
        repeat(lambda latest: Console().print(render(client, latest)))
