"""The options of an application, and the top level of a config file."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.canary import CanaryConfig
from miniserve.config.deployment import DeploymentConfig
from miniserve.config.errors import KeyPath, option_error
from miniserve.config.fields import Json, Name, option
from miniserve.config.logs import LoggingConfig
from miniserve.config.proxy import HTTPOptions, ProxyLocation
from miniserve.config.runtime_env import RuntimeEnv


def check_route_prefix(value: str) -> str:
    if not value.startswith("/") or (value != "/" and value.endswith("/")):
        raise ValueError("should begin with '/' and not end with one")
    if re.search(r"[{}?#]", value) or not value.isprintable():
        raise ValueError("should be a plain path, without braces, '?' or '#'")
    return value


class ApplicationConfig(Options):
    """One entry under `applications` in a config file."""

    place = "on an application"
    unsupported = UNSUPPORTED["application"]

    name: Name = option("default", "A name that is unique in the instance.")
    route_prefix: Annotated[str, AfterValidator(check_route_prefix)] | None = option(
        "/", "The URL path under which the application is served. With null, it gets no HTTP."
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
    canary: CanaryConfig | None = option(
        None, "Try each update on a share of the requests first. A first deploy ignores it."
    )

    @model_validator(mode="after")
    def _check_deployment_names(self) -> Self:
        seen: set[str] = set()
        for index, override in enumerate(self.deployments):
            path: KeyPath = ["deployments", index]
            if override.name is None:
                raise option_error(path, "each entry under deployments needs a name.")
            if override.name in seen:
                raise option_error(path, f"deployment {override.name} is listed twice.")
            seen.add(override.name)
        return self


class ServeConfig(Options):
    """A config file, and the body of the REST API's PUT."""

    place = "at the top of the file"
    unsupported = UNSUPPORTED["config file"]

    proxy_location: ProxyLocation = option(
        ProxyLocation.EveryNode,
        "Which nodes run a proxy: EveryNode, HeadOnly or Disabled.",
        restarts=True,
    )
    http_options: HTTPOptions = option(HTTPOptions(), "The options of the proxies.")
    logging_config: LoggingConfig | None = option(
        None, "The default logging_config of the applications."
    )
    applications: list[ApplicationConfig] = option(..., "The applications to serve.")
    config_id: str | None = option(None, "A label of your own. It has no effect.")

    @model_validator(mode="after")
    def _check_applications_differ(self) -> Self:
        self._check_unique("name")
        self._check_unique("route_prefix")
        return self

    def _check_unique(self, key: str) -> None:
        """Refuse two applications with the same value of the option `key`, other than None."""
        seen: set[str] = set()
        for index, app in enumerate(self.applications):
            value = getattr(app, key)
            if value is None:
                continue
            if value in seen:
                message = f"two applications have the {key} {value!r}. Give each its own."
                raise option_error(["applications", index, key], message)
            seen.add(value)
