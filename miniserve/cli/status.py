"""`miniserve status` and `miniserve dashboard`."""

import json
import sys
import time
from collections.abc import Callable
from typing import Annotated
from urllib.parse import quote

from typer import Option

from miniserve.cli import flags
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

    from miniserve.cli.status_table import render

    if not sys.stdout.isatty():
        end = "\n\n" if watch else "\n"
        repeat(lambda latest: print(*render(client, latest), sep="\n", end=end))
    elif watch:
        with Live(auto_refresh=False) as live:
            repeat(lambda latest: live.update(render(client, latest), refresh=True))
    else:
        repeat(lambda latest: Console().print(render(client, latest)))


def dashboard(
    no_open: Annotated[bool, Option("--no-open", help="Only print the URL.")] = False,
    address: flags.Address = None,
) -> None:
    """Open live charts of the instance in a browser. The URL holds the token, so keep it private.

    Example: miniserve dashboard
    """
    import webbrowser

    client = Client.require(address)
    client.get("events", limit=1)  # A wrong address or token is explained better here than there.
    # A browser sends a fragment to no server, so the token stays out of logs.
    url = f"{client.url}/#token={quote(client.token, safe='')}"
    print(url)
    if not no_open and not webbrowser.open(url):
        print("No browser was found. Open that URL in one.", file=sys.stderr)
