"""`miniserve start`: starts the head of an instance that keeps its applications."""

import os
import time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from miniserve.cli import foreground, systemd
from miniserve.cli.inputs import flags
from miniserve.cli.inputs.instance_flags import InstanceFlags, with_instance_flags
from miniserve.cli.output.console import app_url, say, show_event
from miniserve.exceptions import ConfigError, DeployFailedError
from miniserve.instance import home
from miniserve.instance.client import Client, Json, url_of
from miniserve.instance.events import LONG_POLL_S, EventFeed
from miniserve.instance.launch import WorkerProcess

_STATUS_INTERVAL_S = 0.25


@with_instance_flags
def start(
    config: Annotated[
        Path | None,
        Option("--config", metavar="FILE", help="Serve this config file, and follow its changes."),
    ] = None,
    app_dir: flags.AppDir = None,
    grpc_servicer_functions: Annotated[
        list[str] | None, Option(metavar="PATH", help="Serve this gRPC service. Repeatable.")
    ] = None,
    grpc_port: Annotated[int, Option(metavar="PORT", help="The port for gRPC.")] = 9000,
    grpc_reflection: Annotated[
        bool, Option("--grpc-enable-reflection/--grpc-disable-reflection", help="For grpcurl.")
    ] = True,
    *,
    instance: InstanceFlags,
) -> None:
    """Start a lasting instance. It restores the applications that it had when it last ended.

    Example: miniserve start --detach
    """
    settings = instance.node_settings()
    if config is not None:
        settings |= _settings_for_config(config, app_dir, instance)
    elif app_dir is not None:
        raise ConfigError("--app-dir says where the modules of --config are, so give that too.")
    foreground.interrupt_on_signals()
    started_at = time.time()
    node = WorkerProcess(**settings, lasting=True)
    if not instance.detached:
        foreground.look_after(node)
    with node.aborted_on_failure():
        node.wait_until_ready()
        # Talk to the instance that has just started, and not to one that the environment names.
        os.environ.pop("MINISERVE_ADDRESS", None)
        head = _Head(node, Client.require(), started_at)
        if grpc_servicer_functions:
            options = {"port": grpc_port, "enable_reflection": grpc_reflection}
            functions = {"grpc_servicer_functions": grpc_servicer_functions}
            Client.require().set_grpc_options(options | functions)
        head.announce(instance)
        if instance.detached and config is not None:
            head.wait_for_apps()
    if instance.detached:
        return
    with foreground.until_node_ends(node):
        if config is not None or systemd.is_listening():
            head.wait_for_apps()
        while node.is_running:
            with foreground.ignoring_failure():
                head.show_events(LONG_POLL_S)


def _settings_for_config(path: Path, app_dir: str | None, given: InstanceFlags) -> dict[str, Any]:
    """Check the file. Its options that apply only at a start are used unless a flag sets them."""
    from miniserve.cli.inputs.submission import read_submission_file

    submission = read_submission_file(path, app_dir)
    http_options = submission.config.get("http_options", {})
    settings: dict[str, Any] = {
        "config_file": os.path.abspath(path),
        "config_folders": submission.folders,
        "tracing_config": submission.config.get("tracing_config"),
        "http_options": _only_start_options(http_options) | given.merged_http_options(),
    }
    if given.proxy_location == InstanceFlags().proxy_location:
        settings["proxy_location"] = submission.config.get("proxy_location")
    return settings


def _only_start_options(http_options: Json) -> Json:
    """The others must go back to their defaults when they are removed from the file."""
    from miniserve.config import HTTPOptions, options_that_restart

    names = options_that_restart(HTTPOptions.parse(http_options))
    return {name: value for name, value in http_options.items() if name in names}


class _Head:
    """Reports on the instance that this command has started."""

    def __init__(self, node: WorkerProcess, client: Client, started_at: float) -> None:
        self._node = node
        self._client = client
        self._started_at = started_at
        self._events: EventFeed | None = None

    def announce(self, instance: InstanceFlags) -> None:
        status = self._client.status()
        if status["proxy_location"] != "Disabled":
            http_options = status["http_options"]
            host = instance.advertise_host or http_options["host"]
            uses_tls = bool(http_options["ssl_certfile"])
            say(f"Serving at {url_of(host, http_options['port'], uses_tls)}")
        say(f"The admin API is at {status['address']}, and the state in {home.path()}.")
        if status["applications"] and not status["config_file"]:
            say(f"Restoring {', '.join(status['applications'])}.")

    def wait_for_apps(self) -> None:
        """Wait until each application serves, or needs more than time. Then tell systemd."""
        while not _has_started(status := self._status()):
            with foreground.ignoring_failure():
                self.show_events(_STATUS_INTERVAL_S)
        config_file = status["config_file"]
        if config_file and config_file["error"] and not status["applications"]:
            self._node.abort()
            raise DeployFailedError(config_file["error"])
        with foreground.ignoring_failure():
            self.show_events(wait_s=0)
        serving = [name for name, app in status["applications"].items() if app["can_serve"]]
        for name in serving:
            url = app_url(self._client, status, name)
            say(f"Serving {name} at {url}" if url else f"Serving {name} to handles, without HTTP")
        systemd.notify(f"READY=1\nSTATUS=Serving {len(serving)} applications")

    def show_events(self, wait_s: float) -> None:
        if self._events is None:
            stored = self._client.get("events")
            earlier = [event["id"] for event in stored if event["time"] < self._started_at]
            # Events from the future were stored before the clock was set back.
            earlier += [event["id"] for event in stored if event["time"] > time.time() + 1]
            self._events = EventFeed(self._client, max(earlier, default=0))
        for event in self._events.poll(wait_s):
            show_event(event)

    def _status(self) -> Json:
        while self._node.is_running:
            with foreground.ignoring_failure():
                return self._client.status()
        self._node.wait()
        raise SystemExit  # It was shut down from elsewhere.


def _has_started(status: Json) -> bool:
    if status["config_file"] and status["config_file"]["is_pending"]:
        return False
    return all(app["can_serve"] or _is_held_up(app) for app in status["applications"].values())


def _is_held_up(app: Json) -> bool:
    """True if it has failed, or waits for a node. That node may be waiting for this one."""
    if app["status"] in ("DEPLOY_FAILED", "DELETING", "UNHEALTHY"):
        return True
    problems = [problem for one in app["deployments"].values() for problem in one["problems"]]
    return any(problem["kind"] == "cannot be placed" for problem in problems)
