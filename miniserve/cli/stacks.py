"""`miniserve stacks`: prints where the threads and tasks of replicas are."""

import json
import textwrap
from typing import Annotated

from typer import Argument

from miniserve.cli.inputs import flags, names
from miniserve.cli.output.console import say, say_on_stderr
from miniserve.instance.client import Client


def stacks(
    name: Annotated[str | None, Argument(help="An application, deployment or replica.")] = None,
    app: flags.AppFilter = None,
    deployment: flags.DeploymentFilter = None,
    as_json: flags.AsJson = False,
    address: flags.Address = None,
) -> None:
    """Print the line that each thread and task is at, with its request id. A replica may be stuck.

    Example: miniserve stacks Greeter
    """
    client = Client.require(address)
    replicas = client.get("stacks", **names.select(client, name, app=app, deployment=deployment))
    if as_json:
        print(json.dumps(replicas, indent=2))
        return
    if not replicas:
        say_on_stderr("No replica is running.")
    for replica in replicas:
        where = f"pid {replica['pid']} on node {replica['node_id']}" if replica["pid"] else ""
        say(f"{replica['replica_id']} of {replica['app']}  {where}".rstrip())
        say(textwrap.indent(replica["stacks"], "  ") + "\n")
