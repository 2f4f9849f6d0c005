"""The state machine of a canary, and what a deploy does to one.

Theory of operation
-------------------

A canary is an update whose new version runs beside the stable one, and gets a chosen share of the
requests. The application stays in the phase `deploying`, and its canary has a stage of its own:

    starting ------> preview ------> serving ------> promoting
        |               |               ^                ^
        +---------------|---------------+                |
                        +--------------------------------+

- `starting`: the canary's first replicas start. It gets no requests.
- `preview`: only with `deploy --check`. A secret path reaches the canary, and nothing else does.
- `serving`: only with steps. The canary gets the share of each step in turn, or holds at one.
- `promoting`: its share rises to all requests, as its replicas replace the stable ones.

A canary ends when its promotion is complete. In any stage, it also ends by a rollback, a delete or
another deploy. `canary.py` carries the stages out.
"""

import secrets
from typing import Any

from miniserve.controller.records import AppRecord, CanaryRecord, CanaryStage
from miniserve.controller.rollout.changes import behaviour_of, has_changed
from miniserve.exceptions import ConfigError
from miniserve.spec import AppSpec, DeploymentSpec, DeployOptions

NEXT_STAGES: dict[CanaryStage, tuple[CanaryStage, ...]] = {
    "starting": ("preview", "serving"),
    "preview": ("serving", "promoting"),
    "serving": ("promoting",),
    "promoting": (),
}

_SECRET_BYTES = 16
_COUNT_OPTIONS = {"num_replicas", "autoscaling_config"}


def enter_stage(canary: CanaryRecord, stage: CanaryStage, now: float) -> None:
    """Change the stage. An illegal change is a bug in the controller, and raises."""
    if stage not in NEXT_STAGES[canary.stage]:
        raise RuntimeError(f"a canary cannot go from {canary.stage} to {stage}")
    canary.stage = stage
    canary.since = now


def changed_deployments(stable: AppSpec | None, spec: AppSpec) -> list[DeploymentSpec]:
    """The deployments of `spec` that may answer differently from their stable namesakes."""
    changed: list[DeploymentSpec] = []
    if stable is None:
        return changed
    for new in spec.deployments:
        old = stable.find(new.name)
        if old is not None and has_changed(old, new):
            changed.append(new)
    return changed


def scaled_stable(spec: DeploymentSpec, canary: CanaryRecord) -> DeploymentSpec:
    """A stable deployment's spec, with the count that a scale during the canary gave it."""
    if spec.name not in canary.stable_counts:
        return spec
    options = spec.config.model_dump(exclude=_COUNT_OPTIONS) | canary.stable_counts[spec.name]
    return spec.model_copy(update={"config": spec.config.parse(options)})


def apply_deploy(
    present: AppRecord | None, record: AppRecord, options: DeployOptions, now: float
) -> None:
    """Begin, continue or end the canary of `record`, which a deploy has made from `present`."""
    asks_for_canary = options.canary is not None or options.check_timeout_s is not None
    if asks_for_canary:
        record.canary = _new_canary(record, options, now)
    elif options.returns_to is not None:
        record.canary = None
    elif present and present.canary and behaviour_of(present.spec) == behaviour_of(record.spec):
        # A scale. Both sides must be able to carry the load, so it applies to both.
        counts = present.canary.stable_counts | _changed_counts(present.spec, record.spec)
        record.canary = present.canary.model_copy(
            update={"stable_counts": counts, "full_counts": {}}
        )
    else:
        record.canary = None


def _new_canary(record: AppRecord, options: DeployOptions, now: float) -> CanaryRecord | None:
    """None if there is no check to run, and nothing to compare the new version with."""
    spec = record.spec
    stable = record.stable
    if stable is not None and stable.ingress != spec.ingress:
        raise ConfigError(
            f"application {spec.name}: a canary or a check needs the ingress to keep its name, and "
            f"{stable.ingress} would become {spec.ingress}. Rename it in a deploy of its own."
        )
    canary = CanaryRecord(id=record.generation, since=now)
    if options.canary is not None and changed_deployments(stable, spec):
        canary.steps = options.canary.steps
        canary.step_duration_s = options.canary.duration_s
    if options.check_timeout_s is not None:
        canary.check_timeout_s = options.check_timeout_s
        canary.preview_secret = secrets.token_hex(_SECRET_BYTES)
    elif not canary.steps:
        return None
    return canary


def _changed_counts(before: AppSpec, after: AppSpec) -> dict[str, dict[str, Any]]:
    """The count options of each deployment whose count differs between the two specs."""
    counts = {}
    for new in after.deployments:
        old = before.find(new.name)
        if old is not None and _counts(old) != _counts(new):
            counts[new.name] = _counts(new)
    return counts


def _counts(deployment: DeploymentSpec) -> dict[str, Any]:
    return deployment.config.model_dump(include=_COUNT_OPTIONS)
