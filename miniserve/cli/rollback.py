"""`miniserve rollback`."""

import time
from typing import Annotated

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.cli.inputs.flags import App
from miniserve.cli.inputs.names import _only_app
from miniserve.cli.output.progress import _see_through
from miniserve.instance.client import Client


def rollback(
    app: App = None,
    to: Annotated[int | None, Option("--to", metavar="N", help="A deploy's number.")] = None,
    history: Annotated[bool, Option("--history", help="Only list the deploys.")] = False,
    no_wait: flags.NoWait = False,
    address: flags.Address = None,
) -> None:
    """Return to the version that served before, with the code as it was then.

    Example: miniserve rollback default
    """
    client = Client.require(address)
    app = app or _only_app(client)
    if not history:
        _see_through(client, client.alter(app, "rollback", to=to), no_wait)
        return
    client.get("events", app=app, limit=1)  # It refuses an unknown name, and lists the known.
    for one in client.status()["applications"].get(app, {}).get("deploys", ()):
        when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(one["time"]))
        outcome = one["outcome"].replace("_", " ")
        print(f"{one['number']:>3}  {when}  {one['version']}  {outcome}")
