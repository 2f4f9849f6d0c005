"""What the watch makes of its comparisons: faults that roll back, warnings, and events."""

from collections.abc import Collection
from dataclasses import dataclass

from miniserve.controller.cluster import Cluster
from miniserve.controller.records import AppRecord, CallChunk
from miniserve.controller.rollout.comparison import Comparison, StepCounts, describe_tally
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import Fault
from miniserve.controller.rollout.recent_calls import history_of
from miniserve.policy.verdict import FALSE_ROLLBACK_RISK, Tally, is_clearly_worse
from miniserve.spec import DeploymentSpec

# A version must be this many times slower to cause a warning.
_WARNING_LATENCY_RATIO = 1.5
# With fewer requests, even a version that fails a third of them can go unnoticed.
_MIN_REQUESTS_TO_JUDGE = 30
# For this long after a rollback for errors, the old version is checked for the same errors.
_AFTERMATH_S = 60


@dataclass
class Aftermath:
    """One deployment's requests after its errors have caused a rollback."""

    name: str
    until: float
    history: Tally
    """The old version's requests before the update."""
    rejected: Tally
    restored: Tally

    @property
    def fails_as_much(self) -> bool:
        # The rejected version's rate comes from a few errors, so half of it is close enough.
        if self.restored.rate < self.rejected.rate / 2:
            return False
        return is_clearly_worse(self.restored, self.history, FALSE_ROLLBACK_RISK)


class Findings:
    """Judges one application's comparisons. Warnings go into the record that it is given."""

    def __init__(self, cluster: Cluster) -> None:
        self.aftermath: Aftermath | None = None
        self._cluster = cluster

    def judge(
        self,
        record: AppRecord,
        spec: DeploymentSpec,
        comparison: Comparison,
        baseline: list[CallChunk],
        new_side: Deployment,
    ) -> Fault | None:
        """A fault if the new `spec`, which `new_side` runs, must be rolled back."""
        if not comparison.new.requests:
            return None
        subject = f"Deployment {spec.name}:"
        running = new_side.traffic.running_on(spec.version)
        excess = comparison.describe_excess_errors(baseline, running)
        if excess and spec.config.rollback_on_errors:
            until = self._cluster.now + _AFTERMATH_S
            history = history_of(baseline)
            self.aftermath = Aftermath(spec.name, until, history, comparison.new, Tally())
            fault = Fault(f"{subject} {excess}", _sample_traceback(new_side, spec.version))
            self._record_event(record, fault.text)
            return fault
        if excess:
            text = f"{subject} {excess} It stays, because rollback_on_errors is off."
            self._warn(record, f"errors of {spec.name}", text)
        if comparison.errors.new_alone.errors and not baseline:
            self._warn_of_no_history(record, comparison)

        max_ratio = spec.config.max_latency_ratio
        if max_ratio is not None:
            slowdown = comparison.describe_slowdown(baseline, max_ratio)
            if slowdown:
                return Fault(f"{subject} {slowdown} max_latency_ratio is {max_ratio:g}.")
        slowdown = comparison.describe_slowdown(baseline, _WARNING_LATENCY_RATIO)
        if slowdown:
            self._warn(record, f"latency of {spec.name}", f"{subject} {slowdown}")
        return None

    def report_step(self, record: AppRecord, step: int, counts: dict[str, StepCounts]) -> None:
        """Say what a canary's step has shown. `counts` is by the name of the deployment."""
        subject = f"Step {step + 1} of the canary"
        requests = max((sides.new.requests for sides in counts.values()), default=0)
        if requests < _MIN_REQUESTS_TO_JUDGE:
            text = f"{subject} had too little traffic to judge: {requests} requests."
            self._warn(record, f"step {step}", text)
            return
        parts = [
            f"The new {name} failed {describe_tally(new)}, and the old one {describe_tally(old)}."
            for name, (old, new) in counts.items()
        ]
        self._record_event(record, f"{subject} was not clearly worse. {' '.join(parts)}")

    def report_end(
        self, record: AppRecord, comparisons: Collection[Comparison], with_history: set[str]
    ) -> None:
        """At the end of a watch, warn if there was no fault only for lack of evidence."""
        requests = max((comparison.new.requests for comparison in comparisons), default=0)
        if requests < _MIN_REQUESTS_TO_JUDGE:
            text = f"There was too little traffic to judge the update: {requests} requests."
            self._warn(record, "traffic", text)
            return
        for comparison in comparisons:
            if comparison.new.requests and comparison.name not in with_history:
                self._warn_of_no_history(record, comparison)

    def follow_aftermath(self, record: AppRecord, name: str, tally: Tally) -> None:
        """Count requests of the stable version, and warn if it fails as the rejected one did."""
        aftermath = self.aftermath
        if aftermath is None or aftermath.name != name or self._cluster.now > aftermath.until:
            return
        aftermath.restored = aftermath.restored.plus(tally)
        if aftermath.fails_as_much:
            self.aftermath = None
            text = (
                f"Deployment {name}: the old version fails too, in "
                f"{describe_tally(aftermath.restored)} since the rollback. The cause may lie "
                "outside the update."
            )
            self._warn(record, f"old version of {name}", text)

    def _warn_of_no_history(self, record: AppRecord, comparison: Comparison) -> None:
        text = (
            f"Deployment {comparison.name}: there is no verdict, because no old version has served "
            f"a request to compare with. The new one has failed {describe_tally(comparison.new)}."
        )
        self._warn(record, f"history of {comparison.name}", text)

    def _warn(self, record: AppRecord, topic: str, text: str) -> None:
        """Add a warning to the status and the events, unless this topic already has one."""
        if topic not in record.warnings:
            record.warnings = record.warnings | {topic: text}
            self._cluster.store.put(record)
            self._record_event(record, f"warning: {text}")

    def _record_event(self, record: AppRecord, message: str) -> None:
        self._cluster.record_event("deploy", message, app=record.spec.name)


def _sample_traceback(deployment: Deployment, version: str) -> str:
    for replica in deployment.replicas:
        if replica.version == version and replica.last_traceback:
            return replica.last_traceback.rstrip()
    return ""
