"""`miniserve worker`: starts a node that joins a running head."""

import os
import socket
from typing import Annotated

from typer import Option

from miniserve.cli import systemd
from miniserve.cli.foreground import interrupt_on_signals, look_after, until_node_ends
from miniserve.cli.inputs.instance_flags import InstanceFlags, with_instance_flags
from miniserve.cli.output.console import say
from miniserve.exceptions import ConfigError
from miniserve.instance.client import split_address, url_of
from miniserve.instance.launch import WorkerProcess

_MAX_NODE_ID_LENGTH = 200


@with_instance_flags
def worker(
    address: Annotated[str, Option("--address", "-a", metavar="HOST:PORT", help="The head's.")],
    node_id: Annotated[str | None, Option("--node-id", help="Default: host name and pid.")] = None,
    *,
    instance: InstanceFlags,
    # These two are for the providers, which launch nodes with this command.
    node_type: Annotated[str | None, Option("--node-type", hidden=True)] = None,
    exit_with: Annotated[str | None, Option("--exit-with", hidden=True)] = None,
) -> None:
    """Join a cluster as a node, with the head's token in MINISERVE_TOKEN. SIGTERM drains it.

    Example: miniserve worker --address 10.0.0.1:8265 --host 0.0.0.0
    """
    node_id = node_id or f"{socket.gethostname()}-{os.getpid()}"
    if not node_id.isprintable() or len(node_id) > _MAX_NODE_ID_LENGTH:
        raise ConfigError(
            f"--node-id should be at most {_MAX_NODE_ID_LENGTH} printable characters."
        )
    if instance.tls_ca and not instance.tls_cert:
        raise ConfigError(
            "under TLS a worker needs --tls-cert and --tls-key too, for its replicas."
        )
    interrupt_on_signals()
    node = WorkerProcess(
        join=split_address(address),
        node_id=node_id,
        node_type=node_type,
        exit_with=exit_with,
        **instance.node_settings(),
    )
    look_after(node)
    node.wait_until_ready()
    with until_node_ends(node):
        systemd.notify("READY=1")
        message = f"Node {node_id} has joined"
        if node.port:
            host = instance.advertise_host or instance.host or "127.0.0.1"
            message += f", and serves at {url_of(host, node.port)}"
        say(message)
