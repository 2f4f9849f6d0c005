"""How a new spec differs from the running one."""

import json
from typing import Any

from miniserve.config import DeploymentConfig, options_that_restart
from miniserve.spec import AppSpec, DeploymentSpec, digest


def differences(old: AppSpec | None, new: AppSpec) -> list[dict[str, str]]:
    """For each changed deployment: `add`, `remove`, `restart` or `update` in place, and why."""
    found = [
        {"deployment": spec.name, "action": action, "detail": detail}
        for spec in new.deployments
        for action, detail in _difference(old.find(spec.name) if old else None, spec)
    ]
    for spec in old.deployments if old else ():
        if not new.find(spec.name):
            found.append({"deployment": spec.name, "action": "remove", "detail": ""})
    if old and old.route_prefix != new.route_prefix:
        detail = f"route_prefix {old.route_prefix} → {new.route_prefix}"
        found.append({"deployment": new.ingress, "action": "update", "detail": detail})
    return found


def _difference(old: DeploymentSpec | None, new: DeploymentSpec) -> list[tuple[str, str]]:
    if old is None:
        return [("add", "")]
    was, now = (spec.config.model_dump(mode="json", exclude={"name"}) for spec in (old, new))
    fixed = {*options_that_restart(old.config), *options_that_restart(new.config)}
    options = [
        key if key in fixed else f"{key} {_shown(was.get(key))} → {_shown(now.get(key))}"
        for key in DeploymentConfig.model_fields
        if digest(was.get(key)) != digest(now.get(key))
    ]
    loses_config = old.config.user_config is not None and new.config.user_config is None
    if old.version == new.version and not loses_config:
        return [("update", ", ".join(options))] if options else []
    causes = [
        "code" if key == "archive" else key
        for key in ("archive", "import_path", "args", "env_vars", "pip", "folder")
        if getattr(old.source, key) != getattr(new.source, key)
    ]
    if (old.pickled, old.pickled_code) != (new.pickled, new.pickled_code):
        causes.append("code or arguments")
    return [("restart", ", ".join(causes + options) or "asked for")]


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 80 else f"{text[:77]}..."
