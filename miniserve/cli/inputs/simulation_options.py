"""Turns the KEY=VALUE pairs of `simulate --set` and `--compare` into deployment configs.

The pairs are first collected by dotted path, such as `autoscaling_config.max_replicas`, so that
`--compare` can override one option of a group and keep the rest.
"""

import json
import shlex
from typing import Any

from miniserve.config import ActorOptions, AutoscalingConfig, DeploymentConfig
from miniserve.config.base import Options
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import ConfigError

OPTION_GROUPS: dict[str, type[Options]] = {
    "autoscaling_config": AutoscalingConfig,
    "ray_actor_options": ActorOptions,
}
"""The options of these groups may be written without the group's name."""

_DEFAULT_BOUNDS = {"min_replicas": 1, "max_replicas": 100}

OptionsByPath = dict[str, Any]


def read_configs(set_pairs: list[str], comparisons: list[str]) -> list[DeploymentConfig]:
    """Return the config that `--set` gives, followed by one for each `--compare`."""
    base = _parse_pairs(set_pairs, "--set")
    configs = [_to_config(base, "--set")]
    for text in comparisons:
        subject = f"--compare {text!r}"
        try:
            pairs = shlex.split(text)
        except ValueError as error:
            raise ConfigError(f"{subject}: {error}.") from None
        overrides = _parse_pairs(pairs, "--compare")
        configs.append(_to_config(_merge(base, overrides), subject))
    return configs


def _parse_pairs(pairs: list[str], flag: str) -> OptionsByPath:
    path_by_name = _path_by_name()
    options: OptionsByPath = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise ConfigError(f"{flag} takes KEY=VALUE, such as max_replicas=8, got {pair!r}.")
        name, dot, rest = key.strip().partition(".")
        if name not in path_by_name:
            raise ConfigError(f"{flag}: unknown option {name!r}. {name_hint(name, path_by_name)}")
        path = path_by_name[name] + dot + rest
        value = _parse_value(text.strip())
        if path in OPTION_GROUPS and isinstance(value, dict):
            for inner_name, inner_value in value.items():
                options[f"{path}.{inner_name}"] = inner_value
        elif path == "autoscaling_config.policy" and isinstance(value, str):
            options[f"{path}.policy_function"] = value
        else:
            options[path] = value
    return options


def _path_by_name() -> dict[str, str]:
    paths = {}
    for group_name, group in OPTION_GROUPS.items():
        for name in _option_names(group):
            paths[name] = f"{group_name}.{name}"
    for name in _option_names(DeploymentConfig):
        paths[name] = name
    return paths


def _option_names(group: type[Options]) -> list[str]:
    """Older and unsupported names are included, so that the config can explain them."""
    return [*group.model_fields, *group.renamed, *group.unsupported]


def _parse_value(text: str) -> Any:
    """Read JSON or `None`. Any other text is a string."""
    if text == "None":
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _merge(base: OptionsByPath, overrides: OptionsByPath) -> OptionsByPath:
    """A fixed count in `overrides` replaces the autoscaling of `base`, and the other way round."""
    if overrides.get("num_replicas", "auto") != "auto":
        base = {path: value for path, value in base.items() if not _is_autoscaling(path)}
    elif any(_is_autoscaling(path) for path in overrides):
        base = {path: value for path, value in base.items() if path != "num_replicas"}
    return base | overrides


def _is_autoscaling(path: str) -> bool:
    return path.startswith("autoscaling_config")


def _to_config(options: OptionsByPath, subject: str) -> DeploymentConfig:
    values = _nest(options, subject)
    if values.get("num_replicas") in (None, "auto"):
        autoscaling = values.get("autoscaling_config") or {}
        if isinstance(autoscaling, dict):
            values["autoscaling_config"] = _DEFAULT_BOUNDS | autoscaling
    return DeploymentConfig.parse(values, subject)


def _nest(options: OptionsByPath, subject: str) -> dict[str, Any]:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    values: dict[str, Any] = {}
    for path, value in options.items():
        *group_names, key = path.split(".")
        group = values
        for name in group_names:
            group = group.setdefault(name, {})
            if not isinstance(group, dict):
                raise ConfigError(f"{subject}: {name} is given both whole and in parts.")
        group[key] = value
    return values
