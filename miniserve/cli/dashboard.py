"""`miniserve dashboard`: opens the page that the admin port serves."""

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
    # Try the address and the token first, since the browser would explain a wrong one less well.
    client.get("events", limit=1)
    # A browser does not send the fragment of a URL, so the token stays out of logs.
    url = f"{client.url}/#token={quote(client.token, safe='')}"
    print(url)
    if not no_open and not webbrowser.open(url):
        print("No browser was found. Open that URL in one.", file=sys.stderr)
