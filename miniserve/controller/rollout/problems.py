"""The problems of one deployment, which its status lists.

A status such as HEALTHY only says that the replicas exist. The problems say what happens to the
requests. They decide nothing and are not stored.

Failing and shedding are judged here, and are events when they begin and end. The other kinds are
found elsewhere, with events of their own, and are only collected here.
"""

from typing import Literal, NamedTuple

from miniserve.controller.call_stats import count_errors
from miniserve.controller.cluster import Cluster, RecordEvent
from miniserve.controller.records import SicknessCause
from miniserve.controller.rollout.ejections import Ejections
from miniserve.controller.rollout.faults import headline
from miniserve.controller.rollout.health import Health
from miniserve.controller.rollout.replicas import ReplicaSet
from miniserve.policy.problems import WINDOW_S, Outcomes, RecentOutcomes
from miniserve.wire.messages import DeploymentLoad

ProblemKind = Literal[
    "failing", "shedding", "stuck", "ejected", "over memory", "cannot be placed", "policy"
]

_KIND_BY_SICKNESS: dict[SicknessCause, ProblemKind] = {
    "stuck": "stuck",
    "ejected": "ejected",
    "memory": "over memory",
}
_TIMEOUT_STATUSES = ("408", "504")


class Problem(NamedTuple):
    kind: ProblemKind
    message: str
    since: float
    replica_id: str | None = None
    """None if it concerns the whole deployment."""


class Problems:
    """Follows one deployment's calls and replicas, and lists what is wrong with them."""

    def __init__(self, cluster: Cluster, replicas: ReplicaSet, record_event: RecordEvent) -> None:
        self._cluster = cluster
        self._replicas = replicas
        self._record_event = record_event
        self.outcomes = RecentOutcomes()
        self._of_calls: dict[ProblemKind, Problem] = {}
        self._of_starts: dict[ProblemKind, Problem] = {}
        self._of_replicas: dict[tuple[ProblemKind, str], Problem] = {}
        self._ended_at: dict[Problem, float] = {}
        """The problems of replicas that have recovered or gone.

        A successor can be ready within a fraction of a second, before anyone has seen the status.
        So these stay listed for as long as the calls that they spoiled.
        """

    def current(self) -> list[Problem]:
        """Earliest first."""
        problems = [*self._of_calls.values(), *self._of_starts.values()]
        problems += self._of_replicas.values()
        for problem, ended_at in self._ended_at.items():
            remark = f"This ended {self._cluster.now - ended_at:.0f} s ago."
            problems.append(problem._replace(message=f"{problem.message} {remark}"))
        return sorted(problems, key=lambda problem: problem.since)

    # From the calls

    def handle_load(self, load: DeploymentLoad) -> None:
        timeouts = sum(load.statuses.get(status, 0) for status in _TIMEOUT_STATUSES)
        timeouts_in_queue = min(timeouts, load.abandoned)
        outcomes = Outcomes(
            ended=sum(load.statuses.values()),
            failed=max(0, count_errors(load.statuses) - load.shed - timeouts_in_queue),
            shed=load.shed,
            abandoned=load.abandoned,
            unanswered=load.unanswered,
        )
        self.outcomes.add(outcomes, self._cluster.now)

    def tick(self) -> None:
        """Judge the recent calls, and forget what is too old."""
        now = self._cluster.now
        for problem, ended_at in list(self._ended_at.items()):
            if now - ended_at >= WINDOW_S:
                del self._ended_at[problem]
        if self.outcomes.is_empty and not self._of_calls:
            return
        self.outcomes.expire(now)
        failing = self.outcomes.describe_failing(has_begun="failing" in self._of_calls)
        if failing:
            failing += self._latest_exception()
        self._judge("failing", failing)
        shedding = self.outcomes.describe_shedding(has_begun="shedding" in self._of_calls)
        self._judge("shedding", shedding)

    def _judge(self, kind: ProblemKind, message: str | None) -> None:
        had_problem = kind in self._of_calls
        self._set(self._of_calls, kind, message)
        if message and not had_problem:
            self._record_event("health", f"{kind}: {message}")
        elif had_problem and not message:
            self._record_event("health", f"no longer {kind}")

    def _latest_exception(self) -> str:
        """The end of the message, or "" if no handler has raised lately."""
        latest = max(self._replicas, key=lambda replica: replica.last_traceback_at, default=None)
        if latest is None or self._cluster.now - latest.last_traceback_at > WINDOW_S:
            return ""
        return f" The latest exception: {headline(latest.last_traceback)}"

    # From the pass

    def follow_starts(self, health: Health, shortage: str) -> None:
        failing = None
        if health.failed_starts:
            count = f"{health.failed_starts} in a row"
            failing = f"Replicas fail to start ({count}): {headline(health.error)}"
        self._set(self._of_starts, "failing", failing)
        self._set(self._of_starts, "cannot be placed", shortage)

    def follow_replicas(self, ejections: Ejections) -> None:
        """Collect the replicas that are ejected, sick or over their memory limit."""
        messages: dict[tuple[ProblemKind, str], str] = {}
        for ejected in ejections:
            messages["ejected", ejected.replica_id] = f"{ejected.message}."
        for replica in self._replicas.unsteady.values():
            if replica.sickness is not None:
                key = (_KIND_BY_SICKNESS[replica.sickness.cause], replica.id)
                messages.setdefault(key, f"{replica.id}: {replica.sickness.reason}")
            elif replica.memory_warning:
                messages["over memory", replica.id] = f"{replica.id}: {replica.memory_warning}"

        now = self._cluster.now
        for key in self._of_replicas.keys() - messages.keys():
            self._ended_at[self._of_replicas.pop(key)] = now
        for key in messages.keys() - self._of_replicas.keys():
            kind, replica_id = key
            self._of_replicas[key] = Problem(kind, messages[key], now, replica_id)

    def set_policy_error(self, message: str | None) -> None:
        self._set(self._of_starts, "policy", message)

    def _set(
        self, problems: dict[ProblemKind, Problem], kind: ProblemKind, message: str | None
    ) -> None:
        """Begin, update or end a problem of the whole deployment."""
        if not message:
            problems.pop(kind, None)
        elif kind in problems:
            problems[kind] = problems[kind]._replace(message=message)
        else:
            problems[kind] = Problem(kind, message, self._cluster.now)
