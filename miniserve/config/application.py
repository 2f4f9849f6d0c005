"""The options of an application, and the top level of a config file."""

import re
from collections import Counter
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.deployment import DeploymentConfig
from miniserve.config.errors import fault
from miniserve.config.fields import Json, Name, _option
from miniserve.config.logs import LoggingConfig
from miniserve.config.proxy import HTTPOptions, ProxyLocation
from miniserve.config.runtime_env import RuntimeEnv


def _prefix(value: str) -> str:
    if not value.startswith("/") or (value != "/" and value.endswith("/")):
        raise ValueError("should begin with '/' and not end with one")
    if re.search(r"[{}?#]", value) or not value.isprintable():
        raise ValueError("should be a plain path, without braces, '?' or '#'")
    return value


class ApplicationConfig(Options):
    """One entry under `applications` in a config file."""

    place = "on an application"
    unsupported = UNSUPPORTED["application"]

    name: Name = _option("default", "Unique in the instance.")
    route_prefix: Annotated[str, AfterValidator(_prefix)] | None = _option(
        "/", "The path that it serves; null for no HTTP."
    )
    import_path: str = _option(
        ..., "`module:attribute`: an application, or a function that builds one.", restarts=True
    )
    args: dict[str, Json] = _option({}, "The argument of that function.", restarts=True)
    runtime_env: RuntimeEnv = _option(RuntimeEnv(), "Its processes' environment.", restarts=True)
    deployments: list[DeploymentConfig] = _option([], "By name, options that replace the code's.")
    logging_config: LoggingConfig | None = _option(None, "Unset, the file's.")

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        seen: set[str] = set()
        for index, override in enumerate(self.deployments):
            if override.name is None:
                raise fault("deployments", "each entry under deployments needs a name.", index)
            if override.name in seen:
                raise fault("deployments", f"deployment {override.name} is listed twice.", index)
            seen.add(override.name)
        return self


class ServeConfig(Options):
    """A config file, and the body of the REST API's PUT."""

    place = "at the top of the file"
    unsupported = UNSUPPORTED["config file"]

    proxy_location: ProxyLocation = _option(
        ProxyLocation.EveryNode, "EveryNode, HeadOnly or Disabled.", restarts=True
    )
    http_options: HTTPOptions = _option(HTTPOptions(), "The proxies.")
    logging_config: LoggingConfig | None = _option(None, "For applications without their own.")
    applications: list[ApplicationConfig] = _option(..., "What to serve.")
    config_id: str | None = _option(None, "A label of your own. It has no effect.")

    @model_validator(mode="after")
    def _no_clash(self) -> Self:
        for key in ("name", "route_prefix"):
            seen: Counter[str] = Counter()
            for index, app in enumerate(self.applications):
                seen[value := getattr(app, key)] += 1
                if value is not None and seen[value] > 1:
                    text = f"two applications have the {key} {value!r}. Give each its own."
                    raise fault("applications", text, index, key)
        return self
