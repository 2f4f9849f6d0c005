"""The commands that start and stop nodes."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from miniserve.cli import flags, progress
from miniserve.cli.run import stop_on_signals
from miniserve.exceptions import ConfigError
from miniserve.instance import home
from miniserve.instance.client import Client, UnreachableError, split_address, url_of
from miniserve.instance.events import EventFeed
from miniserve.instance.launch import WorkerProcess


def start(
    host: flags.Host = None,
    port: flags.Port = None,
    admin_port: flags.AdminPort = None,
    admin_host: flags.AdminHost = None,
    detach: Annotated[bool, Option("--detach", help="Run in the background.")] = False,
    resources: flags.Resources = None,
    cluster: Annotated[
        Path | None, Option("--cluster", metavar="FILE", help="Node types to launch on demand.")
    ] = None,
    proxies: flags.Proxies = 1,
    proxy_location: Annotated[
        str, Option("--proxy-location", metavar="WHERE", help="EveryNode, HeadOnly or Disabled.")
    ] = "EveryNode",
    request_timeout: flags.RequestTimeout = None,
    http_options: Annotated[
        str | None, Option("--http-options", metavar="JSON", help="Any others, such as for HTTPS.")
    ] = None,
    access_log: flags.AccessLog = None,
    advertise_host: flags.AdvertiseHost = None,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
) -> None:
    """Start a lasting instance. It restores the applications that it had when it last ended.

    Example: miniserve start --detach
    """
    if proxy_location not in ("EveryNode", "HeadOnly", "Disabled"):
        raise ConfigError(
            f"--proxy-location is EveryNode, HeadOnly or Disabled, not {proxy_location!r}."
        )
    node_types = None
    if cluster:
        from miniserve.config import ClusterConfig
        from miniserve.config.yaml_file import read_options

        node_types = read_options(cluster, ClusterConfig).model_dump(mode="json")
    http = flags.json_object(http_options or "{}", "--http-options")
    stop_on_signals()
    node = WorkerProcess(
        lasting=True,
        detached=detach,
        http_options=http | flags.given(host=host, port=port, request_timeout_s=request_timeout),
        admin_host=admin_host,
        admin_port=admin_port,
        advertise_host=advertise_host,
        resources=flags.resources(resources),
        cluster=node_types,
        proxies=proxies,
        proxy_location=proxy_location,
        access_log=flags.absolute(access_log),
        **_tls(tls_cert, tls_key, tls_ca),
    )
    node.wait_until_ready()
    os.environ.pop("MINISERVE_ADDRESS", None)
    client = Client.require()
    status = client.status()
    options = status["http_options"]
    if proxy_location != "Disabled":
        reached_at = advertise_host or options["host"], options["port"]
        progress.say(f"Serving at {url_of(*reached_at, bool(options['ssl_certfile']))}")
    progress.say(f"The admin API is at {status['address']}, and the state in {home.path()}.")
    if status["applications"]:
        progress.say(f"Restoring {', '.join(status['applications'])}.")
    if not detach:
        with _draining(node), contextlib.suppress(UnreachableError):
            after = max((event["id"] for event in client.get("events", limit=1)), default=0)
            for event in EventFeed(client, after).follow():
                progress.show_event(event)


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


def shutdown(
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask first.")] = False,
    address: flags.Address = None,
) -> None:
    """Drain and stop the instance, with all its nodes. `start` brings its applications back.

    Example: miniserve shutdown -y
    """
    client = Client.require(address)
    names = ", ".join(client.status()["applications"]) or "nothing"
    if not yes:
        typer.confirm(f"Shut down {client.url}, which serves {names}?", abort=True)
    with contextlib.suppress(UnreachableError):  # It may end before its answer is out.
        client.send("POST", "shutdown")
    client.wait_until_down()
    print("miniserve has shut down.")


def _tls(cert: str | None, key: str | None, authority: str | None) -> dict[str, str | None]:
    if (key or authority) and not cert:
        raise ConfigError("--tls-key and --tls-ca need --tls-cert.")
    files = {"tls_cert": cert, "tls_key": key, "tls_ca": authority}
    for name, path in files.items():
        if path and not os.path.isfile(path):
            raise ConfigError(f"--{name.replace('_', '-')}: there is no file {path}.")
    return {name: flags.absolute(path) for name, path in files.items()}


@contextlib.contextmanager
def _draining(node: WorkerProcess) -> Iterator[None]:
    """After the block, stay in the foreground until the node ends. A signal drains it."""
    try:
        yield
        node.wait()
    except KeyboardInterrupt:
        print("\nDraining. Press Ctrl-C again to stop at once.", file=sys.stderr)
        node.stop()
