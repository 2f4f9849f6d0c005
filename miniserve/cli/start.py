"""`miniserve start`: starts the head of an instance that keeps its applications."""

import contextlib
import os

from miniserve.cli.foreground import interrupt_on_signals, until_node_ends
from miniserve.cli.inputs.instance_flags import InstanceFlags, with_instance_flags
from miniserve.cli.output.console import say, show_event
from miniserve.instance import home
from miniserve.instance.client import Client, Json, UnreachableError, url_of
from miniserve.instance.events import EventFeed
from miniserve.instance.launch import WorkerProcess


@with_instance_flags
def start(*, instance: InstanceFlags) -> None:
    """Start a lasting instance. It restores the applications that it had when it last ended.

    Example: miniserve start --detach
    """
    settings = instance.node_settings()
    interrupt_on_signals()
    node = WorkerProcess(**settings, lasting=True)
    with node.aborted_on_failure():
        node.wait_until_ready()
        # Talk to the instance that has just started, and not to one that the environment names.
        os.environ.pop("MINISERVE_ADDRESS", None)
        client = Client.require()
        _announce(client.status(), instance)
    if instance.detached:
        return
    # The instance stops answering when it is shut down from elsewhere.
    with until_node_ends(node), contextlib.suppress(UnreachableError):
        last_id = max((event["id"] for event in client.get("events", limit=1)), default=0)
        for event in EventFeed(client, last_id).follow():
            show_event(event)


def _announce(status: Json, instance: InstanceFlags) -> None:
    if instance.proxy_location != "Disabled":
        http_options = status["http_options"]
        host = instance.advertise_host or http_options["host"]
        uses_tls = bool(http_options["ssl_certfile"])
        say(f"Serving at {url_of(host, http_options['port'], uses_tls)}")
    say(f"The admin API is at {status['address']}, and the state in {home.path()}.")
    if status["applications"]:
        say(f"Restoring {', '.join(status['applications'])}.")
