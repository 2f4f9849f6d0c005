"""The reasons to give up a spec. `Application` runs these checks in each pass, and acts on them.

There are two kinds. `rollout_fault` looks at one deployment while its spec is being rolled out.
`crash_fault` compares the application with a spec that it could return to, so it also applies after
the rollout, until the rollback window ends.
"""

from collections.abc import Iterable

from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import Fault
from miniserve.spec import AppSpec

# One crash can be bad luck, so it takes two to blame the new version.
_CRASHES_THAT_FAIL = 2


def rollout_fault(deployment: Deployment, began_at: float, now: float) -> Fault | None:
    """Why the deployment cannot reach its spec in the rollout that began at `began_at`.

    At the progress deadline, this also condemns the replicas that hang in `reconfigure`, since they
    would not take the rollback's options either.
    """
    health = deployment.health
    if deployment.cannot_start:
        return Fault(f"it failed to start {health.failed_starts} times in a row:", health.error)
    if deployment.reconfiguring.error:
        return Fault("reconfigure failed:", deployment.reconfiguring.error)
    if deployment.is_settled or deployment.progressed_at is None:
        return None

    # A deployment that this rollout does not change may have last made progress long ago.
    stalled_s = now - max(deployment.progressed_at, began_at)
    deadline_s = deployment.spec.config.progress_deadline_s
    if stalled_s <= deadline_s:
        return None
    deployment.reconfiguring.replace_hung()
    description = f"no progress within progress_deadline_s ({deadline_s:g} s)"
    if deployment.shortage:
        return Fault(f"{description}: {deployment.shortage}")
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
