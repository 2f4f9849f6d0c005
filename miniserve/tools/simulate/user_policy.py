"""A user's autoscaling policy in a simulation. A trace has no metrics, so the model gives them."""

from collections.abc import Iterable, Mapping

from miniserve.app.policy_host import PolicyHost
from miniserve.app.tracebacks import has_user_frames, user_traceback
from miniserve.config import AutoscalingPolicy
from miniserve.exceptions import ConfigError
from miniserve.policy.autoscaling.custom import CustomPolicy
from miniserve.tools.simulate.replicas import Replica

FIGURES = ("running", "queued", "in_flight")
"""What a replica can report: its own requests, its share of the queue, or both."""

_NAME = "simulated"
_INTERVAL_S = 0.5


class UserPolicy:
    def __init__(
        self, policy: AutoscalingPolicy, custom: CustomPolicy, stats: Mapping[str, str]
    ) -> None:
        """`stats` gives one of FIGURES for each name that `record_autoscaling_stats` returns."""
        self._name = policy.policy_function
        self._custom = custom
        self._stats = stats
        self._due_at = 0.0
        try:
            self._host = PolicyHost(policy.model_dump() | {"app": "default", "is_shared": False})
        except Exception as error:
            raise self._failure(error) from None

    def tick(self, now: float, target: int, ready: Iterable[Replica], queued: int) -> None:
        if now < self._due_at:
            return
        self._due_at = now + _INTERVAL_S
        replicas = {f"{_NAME}-{replica.sequence}": replica for replica in ready}
        for replica_id, replica in replicas.items():
            figures = {"running": len(replica.requests), "queued": queued / len(replicas)}
            figures["in_flight"] = sum(figures.values())
            values = {name: figures[figure] for name, figure in self._stats.items()}
            self._custom.add_stats(replica_id, values, now)
        try:
            wishes = self._host({_NAME: self._custom.inputs(now, target, list(replicas))})
        except Exception as error:
            raise self._failure(error) from None
        self._custom.wish = wishes[_NAME]

    def _failure(self, error: Exception) -> ConfigError:
        cause = user_traceback(error) if has_user_frames(error) else str(error)
        return ConfigError(f"the policy {self._name} failed: {cause}")
