"""`miniserve worker`."""

import os
import socket
from typing import Annotated

from typer import Option

from miniserve.cli.foreground import _draining, stop_on_signals
from miniserve.cli.inputs import flags
from miniserve.cli.inputs.instance_flags import _tls
from miniserve.cli.output import progress
from miniserve.exceptions import ConfigError
from miniserve.instance.client import split_address, url_of
from miniserve.instance.launch import WorkerProcess


def worker(
    address: Annotated[str, Option("--address", "-a", metavar="HOST:PORT", help="The head's.")],
    node_id: Annotated[str | None, Option("--node-id", help="Default: host name and pid.")] = None,
    host: flags.Host = None,
    port: flags.Port = None,
    resources: flags.Resources = None,
    proxies: flags.Proxies = 1,
    access_log: flags.AccessLog = None,
    advertise_host: flags.AdvertiseHost = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    node_type: Annotated[str | None, Option("--node-type", hidden=True)] = None,
    exit_with: Annotated[str | None, Option("--exit-with", hidden=True)] = None,
) -> None:
    """Join a cluster as a node, with the head's token in MINISERVE_TOKEN. SIGTERM drains it.

    Example: miniserve worker --address 10.0.0.1:8265 --host 0.0.0.0
    """
    node_id = node_id or f"{socket.gethostname()}-{os.getpid()}"
    if not node_id.isprintable() or len(node_id) > 200:
        raise ConfigError("--node-id should be at most 200 printable characters.")
    if tls_ca and not tls_cert:
        raise ConfigError(
            "under TLS a worker needs --tls-cert and --tls-key too, for its replicas."
        )
    stop_on_signals()
    node = WorkerProcess(
        join=split_address(address),
        node_id=node_id,
        node_type=node_type,
        http_options=flags.given(host=host, port=port),
        advertise_host=advertise_host,
        resources=flags.resources(resources),
        proxies=proxies,
        access_log=flags.absolute(access_log),
        exit_with=exit_with,
        **_tls(tls_cert, tls_key, tls_ca),
    )
    node.wait_until_ready()
    with _draining(node):
        url = url_of(advertise_host or host or "127.0.0.1", node.port)
        progress.say(f"Node {node_id} has joined" + (f", and serves at {url}" if node.port else ""))
