"""`miniserve status`."""

import json

from miniserve.cli import flags, progress
from miniserve.client import Client


def status(as_json: flags.AsJson = False, address: flags.Address = None) -> None:
    """Show every application's replicas and traffic, and why the count is what it is.

    Example: miniserve status --json
    """
    found = Client.require(address).status()
    if as_json:
        print(json.dumps(found, indent=2))
        return
    for name, app in found["applications"].items():
        progress.say(f"{name}: {app['status']} {app['message']}")
        for one in app["deployments"].values():
            progress.say(
                f"  {one['name']}: {one['status']}, {len(one['replicas'])} replicas: {one['why']}"
            )
