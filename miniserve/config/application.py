"""The options of an application, and the top level of a config file."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator
from pydantic_core import PydanticCustomError

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.canary import CanaryConfig
from miniserve.config.custom_policy import AutoscalingPolicy
from miniserve.config.deployment import DeploymentConfig
from miniserve.config.errors import KeyPath, option_error
from miniserve.config.fields import Float, Json, Name, option
from miniserve.config.grpc import gRPCOptions
from miniserve.config.logs import LoggingConfig
from miniserve.config.proxy import HTTPOptions, ProxyLocation
from miniserve.config.runtime_env import RuntimeEnv
from miniserve.config.tracing import TracingConfig

_DEFAULT_NAME = "default"
_DEFAULT_PREFIX = "/"


def check_route_prefix(value: str) -> str:
    if not value.startswith("/") or (value != "/" and value.endswith("/")):
        raise ValueError("should begin with '/' and not end with one")
    if re.search(r"[{}?#]", value) or not value.isprintable():
        raise ValueError("should be a plain path, without braces, '?' or '#'")
    return value


class ApplicationConfig(Options):
    """One entry under `applications` in a config file."""

    place = "on an application"
    dropped_when_idle = ("autoscaling_policy", "external_scaler_enabled")

    name: Name = option(_DEFAULT_NAME, "A name that is unique in the instance.")
    route_prefix: Annotated[str, AfterValidator(check_route_prefix)] | None = option(
        _DEFAULT_PREFIX,
        "The URL path under which the application is served. With null, it gets no HTTP.",
    )
    import_path: str = option(
        ..., "`module:attribute`: an application, or a function that builds one.", restarts=True
    )
    args: dict[str, Json] = option(
        {}, "The argument for the function that import_path names.", restarts=True
    )
    runtime_env: RuntimeEnv = option(
        RuntimeEnv(), "The environment of the application's processes.", restarts=True
    )
    deployments: list[DeploymentConfig] = option(
        [], "Options that replace those in the code, by deployment name."
    )
    logging_config: LoggingConfig | None = option(
        None, "How replicas log. If unset, the config file's logging_config."
    )
    api_keys_file: str | None = option(
        None, "A file of keys, one of which each HTTP request must give as a bearer token."
    )
    autoscaling_policy: AutoscalingPolicy | None = option(
        None, "One policy for all its deployments that autoscale. It replaces their own."
    )
    external_scaler_enabled: bool = option(
        False, "Accept replica counts on Ray Serve's route for an external scaler."
    )
    canary: CanaryConfig | None = option(
        None, "Try each update on a share of the requests first. A first deploy ignores it."
    )

    @classmethod
    def _compare_entries(cls, values: Mapping[str, Any]) -> list[PydanticCustomError]:
        problems = []
        seen: set[str] = set()
        for index, override in _entries(values, "deployments"):
            path: KeyPath = ["deployments", index]
            name = override.get("name")
            if name is None:
                problems.append(option_error(path, "each entry under deployments needs a name."))
            elif str(name) in seen:
                problems.append(option_error(path, f"deployment {name} is listed twice."))
            else:
                seen.add(str(name))
        return problems


class ServeConfig(Options):
    """A config file, and the body of the REST API's PUT."""

    place = "at the top of the file"
    unsupported = UNSUPPORTED["config file"]
    dropped_when_idle = ("grpc_options", "target_capacity")

    proxy_location: ProxyLocation = option(
        ProxyLocation.EveryNode,
        "Which nodes run a proxy: EveryNode, HeadOnly or Disabled.",
        restarts=True,
    )
    http_options: HTTPOptions = option(HTTPOptions(), "The options of the proxies.")
    logging_config: LoggingConfig | None = option(
        None, "The default logging_config of the applications."
    )
    grpc_options: gRPCOptions | None = option(None, "The gRPC server. If unset, it stays as it is.")
    target_capacity: Float | None = option(
        None, "A percentage that scales every replica count in the file.", ge=0, le=100
    )
    tracing_config: TracingConfig | None = option(None, "OpenTelemetry's spans.", restarts=True)
    applications: list[ApplicationConfig] = option(..., "The applications to serve.")
    config_id: str | None = option(None, "A label of your own. It has no effect.")

    @classmethod
    def _compare_entries(cls, values: Mapping[str, Any]) -> list[PydanticCustomError]:
        apps = {index: _with_defaults(app) for index, app in _entries(values, "applications")}
        return _repeats(apps, "name") + _repeats(apps, "route_prefix")


def _with_defaults(app: dict[str, Any]) -> dict[str, Any]:
    """Add the default name and prefix, unless a missing or misspelt key makes them doubtful."""
    known_keys = {*ApplicationConfig.model_fields, *ApplicationConfig.unsupported}
    if "import_path" not in app or not known_keys.issuperset(app):
        return app
    return {"route_prefix": _DEFAULT_PREFIX} | app | {"name": app.get("name") or _DEFAULT_NAME}


def _entries(values: Mapping[str, Any], key: str) -> list[tuple[int, dict[str, Any]]]:
    """The groups of options in the list under `key`, with their indexes. Others are skipped."""
    entries = values.get(key)
    if not isinstance(entries, list | tuple):
        return []
    return [
        (index, dict(entry))
        for index, entry in enumerate(entries)
        if isinstance(entry, Mapping | Options)
    ]


def _repeats(apps: dict[int, dict[str, Any]], key: str) -> list[PydanticCustomError]:
    """An error for each application that has the same text under `key` as an earlier one."""
    problems = []
    seen: set[str] = set()
    for index, app in apps.items():
        value = app.get(key)
        if not isinstance(value, str):
            continue
        if value in seen:
            message = f"two applications have the {key} {value!r}. Give each its own."
            problems.append(option_error(["applications", index, key], message))
        seen.add(value)
    return problems
