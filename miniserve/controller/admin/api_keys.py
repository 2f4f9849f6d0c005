"""Giving applications their API keys at a deploy, and saying what that changes."""

from collections.abc import Mapping, Sequence

from miniserve.controller.core import Controller
from miniserve.instance.deploy_result import DeploymentChange, DeployResult
from miniserve.spec import ApiKeys, AppSpec


def set_api_keys(
    controller: Controller,
    specs: Sequence[AppSpec],
    keys_by_app: Mapping[str, ApiKeys],
    result: DeployResult,
    dry_run: bool,
) -> None:
    """Call this in the action that stores `specs`, so that no proxy serves them without keys."""
    for spec in specs:
        app = controller.apps.get(spec.name)  # A dry run creates none.
        old = app.record.api_keys if app else None
        new = keys_by_app.get(spec.name)
        detail = _describe_change(old or ApiKeys(), new or ApiKeys())
        if detail:
            change = DeploymentChange(deployment=spec.ingress, action="update", detail=detail)
            result["applications"][spec.name]["changes"].append(change)
        if old and not new:
            result["warnings"].append(
                f"this deploy has no api_keys_file, so anyone can now use application {spec.name}."
            )
        if app and not dry_run and old != new:
            app.record.api_keys = new
            controller.cluster.store.put(app.record)
            controller.cluster.is_dirty = True
            if detail:
                controller.cluster.record_event("deploy", detail, app=spec.name)


def _describe_change(old: ApiKeys, new: ApiKeys) -> str:
    kept = old.by_hash.keys() & new.by_hash.keys()
    counts = {
        "added": len(new.by_hash) - len(kept),
        "removed": len(old.by_hash) - len(kept),
        "changed": sum(old.by_hash[digest] != new.by_hash[digest] for digest in kept),
    }
    parts = [f"{count} {verb}" for verb, count in counts.items() if count]
    return f"API keys: {', '.join(parts)}" if parts else ""
