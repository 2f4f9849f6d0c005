"""`miniserve dashboard`."""

import sys
from typing import Annotated
from urllib.parse import quote

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.instance.client import Client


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
