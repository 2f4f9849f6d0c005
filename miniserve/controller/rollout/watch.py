"""The watch: judging an update by its requests, during its rollout and its rollback window.

A watch begins when a deploy changes the version or the user_config of a deployment. It has a
`Comparison` for each such deployment, and for each that calls one, directly or not. A call is on
the new side if a replica of the new version or of the canary took it. Where both sides have the
same replicas, a call is on the new side once the update has reached the deployment or a callee.

The stable version's calls extend each deployment's baseline, inside a watch and outside one.

    changes.py       which deployments an update affects
    recent_calls.py  baselines
    comparison.py    the evidence about one deployment
    findings.py      the faults and warnings that follow from the evidence
"""

from typing import NamedTuple, Protocol

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import AppRecord, CanaryRecord, WatchRecord
from miniserve.controller.rollout import changes
from miniserve.controller.rollout.comparison import Comparison
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import Fault
from miniserve.controller.rollout.findings import Findings
from miniserve.controller.rollout.recent_calls import add_calls, next_baseline
from miniserve.policy.verdict import FALSE_ROLLBACK_RISK, Tally
from miniserve.spec import AppSpec
from miniserve.wire.messages import NO_CANARY, DeploymentLoad, RevisionLoad

# Under steady traffic, a baseline is stored this often.
_BASELINE_STORE_PERIOD_S = 5
# For this long after a rollback or a preview, routers may still report its calls.
_LATE_REPORTS_S = 1


class WatchedApplication(Protocol):
    """What a watch needs of its Application, whose module imports this one."""

    record: AppRecord
    deployments: dict[str, Deployment]

    @property
    def canary_deployments(self) -> dict[str, Deployment]: ...


class Verdict(NamedTuple):
    """A reason to roll back, and the spec to return to."""

    fault: Fault
    rollback_target: AppSpec


class _Step(NamedTuple):
    """One of a canary's timed steps."""

    canary_id: int
    index_in_steps: int


class Watch:
    """Sorts one application's calls into old and new, and says when to roll back."""

    def __init__(self, cluster: Cluster, app: WatchedApplication) -> None:
        self._cluster = cluster
        self._app = app
        self._findings = Findings(cluster)
        self._comparisons: dict[str, Comparison] = {}
        """By the name of the deployment. Empty outside a watch."""
        self._step: _Step | None = None
        """The timed step that the last pass found."""
        self._ignores_calls_until = 0.0
        self._baseline_stored_at: dict[str, float] = {}

    # Reports from routers

    def handle_load(self, deployment: Deployment, load: DeploymentLoad) -> None:
        record = self._app.record
        if self._are_calls_misleading() or self._cluster.now < self._ignores_calls_until:
            return
        if deployment.record.canary_id != NO_CANARY and not self._is_canary_side(deployment):
            return  # Its canary has ended.
        comparison = self._comparisons.get(deployment.spec.name)
        canary = record.canary
        if record.watch is None or comparison is None:
            self._count_stable_calls(deployment, load)
        elif canary is None:
            reached = changes.reached_by_rollout(
                record.watch.old, record.spec, self._app.deployments
            )
            self._count_rollout_calls(comparison, deployment, load, reached)
        elif canary.stage == "starting":
            self._count_stable_calls(deployment, load)
        elif deployment.spec.name in self._app.canary_deployments:
            self._count_canary_calls(comparison, deployment, load, canary)
        else:  # Both sides share the deployment, and the canary has reached it.
            self._count_rollout_calls(comparison, deployment, load, set(self._comparisons))

    def _are_calls_misleading(self) -> bool:
        """True in a rollback, and in a preview, whose check may cause errors on purpose."""
        record = self._app.record
        is_preview = record.canary is not None and record.canary.stage == "preview"
        return is_preview or record.phase == "rolling_back"

    def _is_canary_side(self, deployment: Deployment) -> bool:
        canary = self._app.record.canary
        return canary is not None and deployment.record.canary_id == canary.id

    def _count_stable_calls(self, deployment: Deployment, load: DeploymentLoad) -> None:
        record = self._app.record
        name = deployment.spec.name
        stable = (record.stable or record.spec).find(name)
        for part in load.revisions:
            if stable is not None and part.version == stable.version:
                self._extend_baseline(deployment, part)
                self._findings.follow_aftermath(record, name, Tally(part.requests, part.errors))
        if not load.peak:  # The last report of a busy period.
            self._cluster.store.put(deployment.record)

    def _count_rollout_calls(
        self,
        comparison: Comparison,
        deployment: Deployment,
        load: DeploymentLoad,
        reached: set[str],
    ) -> None:
        record = self._app.record
        assert record.watch is not None
        old = record.watch.old.find(comparison.name)
        new = record.spec.find(comparison.name)
        if new is None:
            return
        for part in load.revisions:
            if part.version == new.version and new.name in reached:
                comparison.add_new(part, self._cluster.now)
            elif old is not None and part.version == old.version:
                comparison.add_old(part)
                # Errors that a new callee causes in the old caller must not excuse the update.
                if reached.isdisjoint(new.callees):
                    self._extend_baseline(deployment, part)
        is_old_serving = False
        if old is not None and old.version != new.version:
            is_old_serving = changes.is_serving(deployment, old.version)
        running = deployment.traffic.running_on(new.version)
        comparison.close_rollout_block(is_old_serving=is_old_serving, running=running)

    def _count_canary_calls(
        self,
        comparison: Comparison,
        deployment: Deployment,
        load: DeploymentLoad,
        canary: CanaryRecord,
    ) -> None:
        for part in load.revisions:
            if self._is_canary_side(deployment):
                comparison.add_new(part, self._cluster.now)
            elif part.version == deployment.spec.version:
                comparison.add_old(part)
                self._extend_baseline(deployment, part)
        if canary.share < 1:
            comparison.close_canary_block(canary.share)
        else:
            comparison.close_rollout_block(is_old_serving=False, running=0)

    def _extend_baseline(self, deployment: Deployment, part: RevisionLoad) -> None:
        now = self._cluster.now
        name = deployment.spec.name
        add_calls(deployment.record.baseline, part)
        if now - self._baseline_stored_at.get(name, 0) >= _BASELINE_STORE_PERIOD_S:
            self._baseline_stored_at[name] = now
            self._cluster.store.put(deployment.record)

    # The pass

    def check(self) -> Verdict | None:
        """Begin or end the watch as the record requires, and judge the calls so far."""
        now = self._cluster.now
        if self._are_calls_misleading():
            self._ignores_calls_until = now + _LATE_REPORTS_S
        self._follow_record()
        watch = self._app.record.watch
        if watch is None:
            return None
        is_over = watch.until is not None and now > watch.until
        if watch.is_judged:
            fault = self._judge()
            if fault:
                return Verdict(fault, watch.old)
            self._report_step_if_over()
            if is_over:
                self._report_end()
        if is_over:
            self._end(watch)
        return None

    def _follow_record(self) -> None:
        record = self._app.record
        if record.watch is not None:
            is_current = record.watch.behaviour == changes.behaviour_of(record.spec)
            if not is_current or record.phase not in ("deploying", "running"):
                self._end(record.watch)
                record.warnings = {}
        if record.watch is None:
            self._comparisons = {}
            if record.phase == "deploying" and record.stable is not None:
                self._begin_if_changed(record.stable)

        watch = record.watch
        if watch is None:
            return
        if not self._comparisons:
            names = sorted(changes.affected_by_update(watch.old, record.spec))
            self._comparisons = {
                name: Comparison(name, FALSE_ROLLBACK_RISK / len(names)) for name in names
            }
        if record.phase == "running" and watch.until is None:
            window_s = max(spec.config.rollback_window_s for spec in record.spec.deployments)
            watch.until = self._cluster.now + window_s
            self._cluster.store.put(record)

    def _begin_if_changed(self, old: AppSpec) -> None:
        record = self._app.record
        behaviour = changes.behaviour_of(record.spec)
        if behaviour == changes.behaviour_of(old):
            return
        is_judged = record.history[-1].options.watches_errors
        record.watch = WatchRecord(old=old, behaviour=behaviour, is_judged=is_judged)
        record.warnings = {}
        self._cluster.store.put(record)
        self._findings.aftermath = None
        for deployment in self._app.deployments.values():
            self._cluster.store.put(deployment.record)  # With its baseline.
            for replica in deployment.replicas:
                replica.last_traceback = ""

    def _end(self, watch: WatchRecord) -> None:
        """End the watch. If its update became the stable spec, its calls become the baseline."""
        record = self._app.record
        if record.stable and changes.behaviour_of(record.stable) == watch.behaviour:
            for name in self._comparisons.keys() & self._app.deployments.keys():
                stored = self._app.deployments[name].record
                stored.baseline = next_baseline(stored.baseline, self._comparisons[name].new_calls)
                self._cluster.store.put(stored)
        record.watch = None
        self._cluster.store.put(record)
        self._comparisons = {}
        self._step = None

    def _judge(self) -> Fault | None:
        """Callees are judged first, so that a fault names the cause and not a caller."""
        app = self._app
        for spec in app.record.spec.deployments:
            comparison = self._comparisons.get(spec.name)
            own = app.deployments.get(spec.name)
            if comparison is None or own is None:
                continue
            new_side = app.canary_deployments.get(spec.name, own)
            baseline = own.record.baseline
            fault = self._findings.judge(app.record, spec, comparison, baseline, new_side)
            if fault:
                return fault
        return None

    def _report_step_if_over(self) -> None:
        canary = self._app.record.canary
        step = None
        if canary and canary.stage == "serving" and canary.step_duration_s is not None:
            step = _Step(canary.id, canary.step)
        ended = self._step
        self._step = step
        if ended is None or ended == step or canary is None or canary.id != ended.canary_id:
            return
        counts = {
            name: comparison.end_step()
            for name, comparison in self._comparisons.items()
            if name in self._app.canary_deployments
        }
        self._findings.report_step(self._app.record, ended.index_in_steps, counts)

    def _report_end(self) -> None:
        deployments = self._app.deployments
        with_history = {name for name in deployments if deployments[name].record.baseline}
        self._findings.report_end(self._app.record, self._comparisons.values(), with_history)
