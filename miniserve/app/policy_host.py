"""Calling a user's autoscaling policy, in its own process or in `miniserve simulate`."""

import inspect
import math
import numbers
import reprlib
import statistics
from typing import Any

from miniserve._context import DeploymentID, ReplicaID
from miniserve.app.importing import find_target
from miniserve.config import AutoscalingConfig, AutoscalingContext
from miniserve.config.custom_policy import TimeStampedValue
from miniserve.exceptions import ConfigError

_AGGREGATE: dict[str, Any] = {"mean": statistics.fmean, "max": max, "min": min}


class _Memory:
    """What is kept about one deployment between calls."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        self.target: int | None = None
        self.rose_at: float | None = None
        self.fell_at: float | None = None

    def see_target(self, target: int, now: float) -> None:
        if self.target is not None and target > self.target:
            self.rose_at = now
        elif self.target is not None and target < self.target:
            self.fell_at = now
        self.target = target


class PolicyHost:
    def __init__(self, setup: dict[str, Any]) -> None:
        """`setup` has the fields of AutoscalingPolicy, `app`, and `is_shared`."""
        self._app = setup["app"]
        self._is_shared = setup["is_shared"]
        self._memories: dict[str, _Memory] = {}
        path, self._policy = find_target(setup["policy_function"])
        if inspect.isclass(self._policy):
            self._policy = self._policy(**setup.get("policy_kwargs", {}))
        if not callable(self._policy):
            raise ConfigError(f"{path} cannot be called.")

    def __call__(self, inputs: dict[str, dict[str, Any]]) -> dict[str, float]:
        """From `CustomPolicy.inputs` to the wishes, both by the deployment's name."""
        contexts = [self._make_context(name, figures) for name, figures in inputs.items()]
        if not contexts:
            return {}
        by_id = {context.deployment_id: context for context in contexts}
        match self._is_shared, self._policy(by_id if self._is_shared else contexts[0]):
            case True, [dict(wishes), dict() | None as states] if by_id.keys() >= wishes.keys():
                pass
            case False, [wish, dict() | None as state]:
                wishes = dict.fromkeys(by_id, wish)
                states = dict.fromkeys(by_id, state)
            case _, returned:
                first = "the counts by deployment_id" if self._is_shared else "a count"
                shown = reprlib.repr(returned)
                raise ConfigError(f"it should return {first} and its state, but returned {shown}.")
        for one in by_id.keys() & (states or {}).keys():
            self._memories[one.name].state = (states or {})[one] or {}
        return {one.name: _checked(wish) for one, wish in wishes.items()}

    def _make_context(self, name: str, figures: dict[str, Any]) -> AutoscalingContext:
        config = AutoscalingConfig.parse(figures["config"])
        memory = self._memories.setdefault(name, _Memory())
        memory.see_target(figures["target"], figures["now"])
        raw = {
            metric: {
                ReplicaID(replica): [TimeStampedValue(*point) for point in points]
                for replica, points in by_replica.items()
            }
            for metric, by_replica in figures["raw_metrics"].items()
        }
        aggregate = _AGGREGATE[config.aggregation_function]
        aggregated = {
            metric: {
                one: aggregate([value for _, value in points]) for one, points in series.items()
            }
            for metric, series in raw.items()
        }
        return AutoscalingContext(
            deployment_id=DeploymentID(name, self._app),
            deployment_name=name,
            app_name=self._app,
            current_num_replicas=len(figures["running"]),
            target_num_replicas=figures["target"],
            running_replicas=[ReplicaID(one) for one in figures["running"]],
            total_num_requests=figures["total_num_requests"],
            total_queued_requests=figures["total_queued_requests"],
            aggregated_metrics=aggregated,
            raw_metrics=raw,
            capacity_adjusted_min_replicas=config.min_replicas,
            capacity_adjusted_max_replicas=config.max_replicas,
            policy_state=memory.state,
            last_scale_up_time=memory.rose_at,
            last_scale_down_time=memory.fell_at,
            current_time=figures["now"],
            config=config,
        )


def _checked(wish: Any) -> float:
    is_number = isinstance(wish, numbers.Real) and not isinstance(wish, bool)
    if not is_number or not 0 <= float(wish) < math.inf:
        raise ConfigError(f"a count should be a number from 0 up, got {reprlib.repr(wish)}.")
    return float(wish)
