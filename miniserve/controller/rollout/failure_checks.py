"""The reasons to give up a spec. Each check returns a fault or None, and changes nothing.

`Application._check_for_failure` calls them at the start of each pass, so a new check needs a call
there. `error_fault` and `stall_fault` look at one deployment while its spec is being rolled out.
`crash_fault` compares the application with a spec that it could return to, so it also applies after
the rollout, until the rollback window ends. `watch.py` adds the checks of errors and latency.
"""

from collections.abc import Iterable

from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import Fault
from miniserve.spec import AppSpec

# One crash can be bad luck, so it takes two to blame the new version.
_CRASHES_THAT_FAIL = 2


def error_fault(deployment: Deployment) -> Fault | None:
    """A fault if the deployment's replicas keep failing to start, or if `reconfigure` raised."""
    health = deployment.health
    if deployment.cannot_start:
        return Fault(f"it failed to start {health.failed_starts} times in a row:", health.error)
    if deployment.reconfiguring.error:
        return Fault("reconfigure failed:", deployment.reconfiguring.error)
    return None


def stall_fault(deployment: Deployment, began_at: float, now: float) -> Fault | None:
    """A fault if the rollout that began at `began_at` has passed its progress deadline."""
    if deployment.is_settled or deployment.progressed_at is None:
        return None

    # A deployment that this rollout does not change may have last made progress long ago.
    stalled_s = now - max(deployment.progressed_at, began_at)
    deadline_s = deployment.spec.config.progress_deadline_s
    if stalled_s <= deadline_s:
        return None
    description = f"no progress within progress_deadline_s ({deadline_s:g} s)"
    if deployment.shortage:
        return Fault(f"{description}: {deployment.shortage}")
    if deployment.health.failed_starts:
        return Fault(f"{description}. The last start failed:", deployment.health.error)
    return Fault(f"{description}.")


def crash_fault(deployments: Iterable[Deployment], rollback_target: AppSpec) -> Fault | None:
    """A fault if too many replicas have crashed whose version is not in `rollback_target`."""
    old_versions = {spec.version for spec in rollback_target.deployments}
    with_crashes = [
        deployment
        for deployment in deployments
        if deployment.record.crashes
        and deployment.spec.version not in old_versions
        and not deployment.is_retiring
    ]
    crashes = sum(deployment.record.crashes for deployment in with_crashes)
    if crashes < _CRASHES_THAT_FAIL:
        return None
    last = with_crashes[-1]
    return Fault(
        f"Deployment {last.spec.name}: {crashes} new replicas died or turned unhealthy. The last:",
        last.health.error,
    )


def window_end_after_crashes(deployments: Iterable[Deployment], until: float) -> float:
    """The end of a rollback window, given that a crash inside it begins it again.

    The replacement gets a whole window after its start. Otherwise a lone replica that turns
    unhealthy after half of the window would never fail a second time within it.
    """
    extended = until
    for deployment in deployments:
        crashed_at = deployment.health.crashed_at
        is_first_crash = 0 < deployment.record.crashes < _CRASHES_THAT_FAIL
        if is_first_crash and crashed_at is not None and crashed_at <= until:
            ready_at = crashed_at + (deployment.record.startup_s or 0)
            extended = max(extended, ready_at + deployment.spec.config.rollback_window_s)
    return extended
