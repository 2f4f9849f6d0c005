"""Making the stored times fit a new controller's clock.

A controller's clock never jumps, but it starts from the wall clock, which may have been stepped
since the last controller started. Within one instance the size of the step is known, and the stored
times are shifted by it. In any case, no time of the past may lie in the future.
"""

from miniserve.controller.records import AppRecord, DeploymentRecord, Replica

_JUST_BEFORE_S = 0.001


def align_replica(replica: Replica, shift_s: float, now: float) -> None:
    replica.since = min(replica.since + shift_s, now)
    # Before `now`, which marks it as the replica of an earlier controller.
    replica.started_at = min(replica.started_at + shift_s, now - _JUST_BEFORE_S)


def align_deployment(record: DeploymentRecord) -> None:
    """An earlier release may have stored a negative duration."""
    if record.startup_s is not None and record.startup_s < 0:
        record.startup_s = None


def align_app(record: AppRecord, shift_s: float, now: float) -> None:
    configs = [deployment.config for deployment in record.spec.deployments]
    # A crash begins the window again, once the replacement has started.
    latest_end = now + max(one.rollback_window_s + one.progress_deadline_s for one in configs)
    if record.watch_until:
        record.watch_until = min(record.watch_until + shift_s, latest_end)
    if record.watch is not None and record.watch.until is not None:
        record.watch.until = min(record.watch.until + shift_s, latest_end)
    if record.canary is not None:
        record.canary.since = min(record.canary.since + shift_s, now)
