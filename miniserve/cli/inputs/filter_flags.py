"""The flags of `events` and `logs`."""

from typing import Annotated

from typer import Option

from miniserve.cli.inputs.names import _MAX_LIMIT

App = Annotated[str | None, Option("--app", "--name", help="Only this application's.")]

Deployment = Annotated[str | None, Option("--deployment", help="Only this deployment's.")]

Follow = Annotated[
    bool, Option("--follow", "-f", help="Go on until Ctrl-C. JSON is then one object a line.")
]

Tail = Annotated[
    int, Option("--tail", min=1, max=_MAX_LIMIT, metavar="N", help="How many of the latest.")
]
