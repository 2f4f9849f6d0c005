"""Describes how a new spec differs from the current one.

The user sees this description. If it is empty, the application is not deployed again.
"""

import json
from typing import Any

from miniserve.config import DeploymentConfig, options_that_restart
from miniserve.instance.deploy_result import DeploymentChange
from miniserve.spec import AppSpec, DeploymentSpec, digest

# The fields of Source that a user would recognise as a cause of a restart, with their labels.
_SOURCE_LABELS = {
    "archive": "code",
    "extra_archives": "code",
    "py_modules": "code",
    "import_path": "import_path",
    "args": "args",
    "env_vars": "env_vars",
    "pip": "pip",
    "folder": "folder",
}
_MAX_VALUE_LENGTH = 80


def diff_specs(old: AppSpec | None, new: AppSpec) -> list[DeploymentChange]:
    """Return what happens to each deployment that changes, and why."""
    if old is None:
        return [_added(deployment) for deployment in new.deployments]

    changes = []
    for deployment in new.deployments:
        change = _diff_deployment(old.find(deployment.name), deployment)
        if change:
            changes.append(change)
    for deployment in old.deployments:
        if not new.find(deployment.name):
            changes.append(DeploymentChange(deployment=deployment.name, action="remove", detail=""))
    if old.has_external_scaler != new.has_external_scaler:
        detail = f"external_scaler_enabled → {new.has_external_scaler}"
        changes.append(DeploymentChange(deployment=new.ingress, action="update", detail=detail))
    if old.route_prefix != new.route_prefix:
        detail = f"route_prefix {old.route_prefix} → {new.route_prefix}"
        changes.append(DeploymentChange(deployment=new.ingress, action="update", detail=detail))
    return changes


def _added(deployment: DeploymentSpec) -> DeploymentChange:
    return DeploymentChange(deployment=deployment.name, action="add", detail="")


def _diff_deployment(old: DeploymentSpec | None, new: DeploymentSpec) -> DeploymentChange | None:
    if old is None:
        return _added(new)
    options = _changed_options(old.config, new.config)
    if old.is_paused != new.is_paused:
        options.append("scaled to zero" if new.is_paused else "no longer scaled to zero")
    if old.shares_policy != new.shares_policy:
        options.append("autoscaling_policy")
    # `reconfigure` cannot undo a user_config, so removing it needs new replicas.
    loses_user_config = old.config.user_config is not None and new.config.user_config is None
    if old.version != new.version or loses_user_config:
        # If nothing else differs, the version changed because of `miniserve restart`.
        detail = ", ".join(_changed_source(old, new) + options) or "asked for"
        return DeploymentChange(deployment=new.name, action="restart", detail=detail)
    if options:
        return DeploymentChange(deployment=new.name, action="update", detail=", ".join(options))
    return None


def _changed_options(old: DeploymentConfig, new: DeploymentConfig) -> list[str]:
    old_values = old.model_dump(mode="json", exclude={"name"})
    new_values = new.model_dump(mode="json", exclude={"name"})
    restarting_options = {*options_that_restart(old), *options_that_restart(new)}
    descriptions = []
    for name in DeploymentConfig.model_fields:
        old_value = old_values.get(name)
        new_value = new_values.get(name)
        # Digests tell apart values that Python finds equal, such as 1 and True.
        if digest(old_value) == digest(new_value):
            continue
        if name in restarting_options:  # Its value may hold env_vars, which are secret.
            descriptions.append(name)
        else:
            descriptions.append(f"{name} {_format_value(old_value)} → {_format_value(new_value)}")
    return descriptions


def _changed_source(old: DeploymentSpec, new: DeploymentSpec) -> list[str]:
    labels = [
        label
        for field, label in _SOURCE_LABELS.items()
        if getattr(old.source, field) != getattr(new.source, field)
    ]
    if old.pickled != new.pickled or old.pickled_code != new.pickled_code:
        labels.append("code or arguments")
    return list(dict.fromkeys(labels))


def _format_value(value: Any) -> str:
    if value is None:
        return "unset"
    text = json.dumps(value, ensure_ascii=False)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    return text[: _MAX_VALUE_LENGTH - len("...")] + "..."
