"""The flags that set up a node, declared once for `run`, `start` and `worker`.

To add a flag, add a field to `InstanceFlags`. Its value goes to the field of `NodeSettings` that
has the same name. A value that needs checking or converting also gets a line in `node_settings`.
"""

import functools
import inspect
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

from typer import Option

from miniserve.cli.inputs import flags
from miniserve.exceptions import ConfigError


class InstanceFlags(NamedTuple):
    """The values of the flags, in the order of `--help`.

    Each annotation holds the type, the flag, and the commands that have the flag. In any other
    command the field keeps its default.
    """

    host: Annotated[
        str | None,
        Option(
            "--host", "--http-host", metavar="HOST", help="Where to listen (default: 127.0.0.1)."
        ),
        ("run", "start", "worker"),
    ] = None

    port: Annotated[
        int | None,
        Option(
            "--port",
            "--http-port",
            min=0,
            max=65535,
            metavar="PORT",
            help="For HTTP (default: 8000; 0 picks one).",
        ),
        ("run", "start", "worker"),
    ] = None

    admin_port: Annotated[
        int | None,
        Option(
            min=0,
            max=65535,
            metavar="PORT",
            help="For the admin API and for workers (default: 8265).",
        ),
        ("run", "start"),
    ] = None

    admin_host: Annotated[
        str | None,
        Option(metavar="HOST", help="For the admin port (default: --host)."),
        ("run", "start"),
    ] = None

    detached: Annotated[
        bool,
        Option("--detach", help="Run in the background."),
        ("start",),
    ] = False

    resources: Annotated[
        str | None,
        Option(metavar="JSON", help='In place of what is detected: {"CPU": 4, "GPU": 1}.'),
        ("run", "start", "worker"),
    ] = None

    cluster: Annotated[
        Path | None,
        Option(metavar="FILE", help="Node types to launch on demand."),
        ("start",),
    ] = None

    proxies: Annotated[
        int,
        Option("--proxies", min=1, max=256, metavar="N", help="Proxy processes on the one port."),
        ("run", "start", "worker"),
    ] = 1

    proxy_location: Annotated[
        str,
        Option(metavar="WHERE", help="EveryNode, HeadOnly or Disabled."),
        ("start",),
    ] = "EveryNode"

    request_timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="Queue time included; then 408."),
        ("run", "start"),
    ] = None

    http_options: Annotated[
        str | None,
        Option(metavar="JSON", help="Any others, such as for HTTPS."),
        ("start",),
    ] = None

    access_log: Annotated[
        str | None,
        Option(metavar="FILE", help="Append a JSON line for each request."),
        ("run", "start", "worker"),
    ] = None

    access_log_inner: Annotated[
        bool,
        Option("--access-log-inner", help="And one for each of its handle calls and batches."),
        ("run", "start", "worker"),
    ] = False

    drain_timeout_s: Annotated[
        float | None,
        Option("--drain-timeout", metavar="SECONDS", help="After SIGTERM (default: 120)."),
        ("start", "worker"),
    ] = None

    hang_timeout_s: Annotated[
        float | None,
        Option("--hang-timeout", metavar="SECONDS", help="For its own processes (default: 10)."),
        ("run", "start", "worker"),
    ] = None

    node_grace_s: Annotated[
        float | None,
        Option("--node-grace", metavar="SECONDS", help="For a silent node (default: 20)."),
        ("start",),
    ] = None

    advertise_host: Annotated[
        str | None,
        Option(metavar="HOST", help="How other nodes reach this one."),
        ("start", "worker"),
    ] = None

    tls_cert: Annotated[
        str | None,
        Option(metavar="FILE", help="Puts the admin port and links under TLS."),
        ("start", "worker"),
    ] = None

    tls_key: Annotated[
        str | None,
        Option(metavar="FILE", help="That certificate's key."),
        ("start", "worker"),
    ] = None

    tls_ca: Annotated[
        str | None,
        Option(metavar="FILE", help="Who signed it (default: itself)."),
        ("start", "worker"),
    ] = None

    def node_settings(self) -> dict[str, Any]:
        """Check the flags, and return them as the keyword arguments of a `WorkerProcess`."""
        if self.proxy_location not in ("EveryNode", "HeadOnly", "Disabled"):
            raise ConfigError(
                f"--proxy-location is EveryNode, HeadOnly or Disabled, not {self.proxy_location!r}."
            )
        if (self.tls_key or self.tls_ca) and not self.tls_cert:
            raise ConfigError("--tls-key and --tls-ca need --tls-cert.")
        if self.access_log_inner and not self.access_log:
            raise ConfigError("--access-log-inner needs --access-log FILE.")
        _check_seconds(self.drain_timeout_s, "--drain-timeout", minimum=0)
        _check_seconds(self.hang_timeout_s, "--hang-timeout", minimum=1)
        _check_seconds(self.node_grace_s, "--node-grace", minimum=0)
        settings = self._asdict()
        for part_of_http_options in ("host", "port", "request_timeout"):
            del settings[part_of_http_options]
        settings.update(
            cluster=_read_cluster_file(self.cluster),
            http_options=self.merged_http_options(),
            resources=flags.parse_resources(self.resources),
            access_log=flags.absolute_path(self.access_log),
            tls_cert=_existing_file(self.tls_cert, "--tls-cert"),
            tls_key=_existing_file(self.tls_key, "--tls-key"),
            tls_ca=_existing_file(self.tls_ca, "--tls-ca"),
        )
        return settings

    def merged_http_options(self) -> dict[str, Any]:
        """Return `--http-options`, overridden by the HTTP options that have their own flags."""
        options = flags.parse_json_object(self.http_options, "--http-options")
        return options | flags.without_none(
            host=self.host, port=self.port, request_timeout_s=self.request_timeout
        )


def with_instance_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `instance: InstanceFlags` parameter with the flags that it has.

    typer sees one parameter for each flag, and the command receives them as one object.
    """
    flag_parameters = _flag_parameters(command.__name__)
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        if parameter.name == "instance":
            parameters += flag_parameters
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        values = {flag.name: arguments.pop(flag.name) for flag in flag_parameters}
        command(instance=InstanceFlags(**values), **arguments)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return wrapper


def _flag_parameters(command_name: str) -> list[inspect.Parameter]:
    """Return a keyword-only parameter for each flag that the command has."""
    parameters = []
    for field in inspect.signature(InstanceFlags).parameters.values():
        commands = get_args(field.annotation)[-1]
        if command_name in commands:
            parameters.append(field.replace(kind=inspect.Parameter.KEYWORD_ONLY))
    return parameters


def _check_seconds(value: float | None, flag: str, minimum: float) -> None:
    if value is not None and not minimum <= value < math.inf:
        raise ConfigError(f"{flag} should be a number of seconds from {minimum} up, got {value:g}.")


def _read_cluster_file(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    from miniserve.config import ClusterConfig
    from miniserve.config.yaml_file import read_options

    return read_options(path, ClusterConfig).model_dump(mode="json")


def _existing_file(path: str | None, flag: str) -> str | None:
    if path and not os.path.isfile(path):
        raise ConfigError(f"{flag}: there is no file {path}.")
    return flags.absolute_path(path)
