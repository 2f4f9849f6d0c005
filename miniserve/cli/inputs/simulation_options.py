"""Reads --set and --compare."""

import json
import shlex
from typing import TYPE_CHECKING, Any

from miniserve.exceptions import ConfigError

if TYPE_CHECKING:
    from miniserve.config import DeploymentConfig

_DEFAULT_MAX_REPLICAS = 100


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ConfigError(f"--compare {text!r}: {error}.") from None


def _options(pairs: list[str], flag: str) -> dict[str, Any]:
    """Options by dotted path. One that belongs in a group may be given without the group."""
    from miniserve.config import ActorOptions, AutoscalingConfig, DeploymentConfig
    from miniserve.config.base import Options
    from miniserve.config.suggestions import name_hint

    groups: dict[str, type[Options]] = {
        "autoscaling_config.": AutoscalingConfig,
        "ray_actor_options.": ActorOptions,
        "": DeploymentConfig,
    }
    paths = {
        key: prefix + key
        for prefix, group in groups.items()
        for key in (*group.model_fields, *group.renamed, *group.unsupported)
    }
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ConfigError(f"{flag} takes KEY=VALUE, such as max_replicas=8, got {pair!r}.")
        first, dot, rest = key.partition(".")
        if first not in paths:
            raise ConfigError(f"{flag}: unknown option {first!r}. {name_hint(first, paths)}")
        try:
            value = json.loads("null" if text == "None" else text)
        except (ValueError, RecursionError):
            value = text
        path = paths[first] + dot + rest
        if f"{path}." in groups and isinstance(value, dict):
            options |= {f"{path}.{inner}": item for inner, item in value.items()}
        else:
            options[path] = value
    return options


def _config(base: dict[str, Any], over: dict[str, Any], subject: str) -> "DeploymentConfig":
    from miniserve.config import DeploymentConfig

    # A compared fixed count replaces the autoscaling under it, and the other way round.
    if over.get("num_replicas", "auto") != "auto":
        base = {path: value for path, value in base.items() if not path.startswith("autoscaling")}
    elif any(path.startswith("autoscaling") for path in over):
        base = {path: value for path, value in base.items() if path != "num_replicas"}
    values: dict[str, Any] = {}
    for path, value in (base | over).items():
        *outer, key = path.split(".")
        group = values
        for name in outer:
            if not isinstance(group := group.setdefault(name, {}), dict):
                raise ConfigError(f"{subject}: {name} is given both whole and in parts.")
        group[key] = value
    if values.get("num_replicas") in (None, "auto"):
        scaling = values.get("autoscaling_config") or {}
        if isinstance(scaling, dict):
            bounds = {"min_replicas": 1, "max_replicas": _DEFAULT_MAX_REPLICAS}
            values["autoscaling_config"] = bounds | scaling
    return DeploymentConfig.parse(values, subject)
