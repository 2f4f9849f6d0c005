"""The commands that start and stop nodes."""

import contextlib
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from miniserve.cli.foreground import _draining, stop_on_signals
from miniserve.cli.inputs import flags
from miniserve.cli.inputs.instance_flags import _tls
from miniserve.cli.output import progress
from miniserve.exceptions import ConfigError
from miniserve.instance import home
from miniserve.instance.client import Client, UnreachableError, url_of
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
