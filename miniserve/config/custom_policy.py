"""A user's own autoscaling policy: how it is named, and what it is told. The names are Ray's."""

import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator

from miniserve.config.base import Options
from miniserve.config.fields import Json, option


class AggregationFunction(StrEnum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"


def as_import_path(value: Any) -> Any:
    if not callable(value):
        return value
    name = getattr(value, "__qualname__", "<")
    module = value.__module__
    if module == "__main__":
        module = Path(getattr(sys.modules[module], "__file__", "<")).stem
    if "<" in name + module:
        raise ValueError(
            "should be defined at the top level of a module, so that it can be imported"
        )
    return f"{module}:{name}"


class AutoscalingPolicy(Options):
    place = "inside a policy"
    renamed: ClassVar = {"name": ("policy_function",)}

    policy_function: Annotated[str, BeforeValidator(as_import_path)] = option(
        ..., "A function or a class, or `module:name`.", min_length=1
    )
    policy_kwargs: dict[str, Json] = option({}, "The arguments of a class's constructor.")


class TimeStampedValue(NamedTuple):
    timestamp: float
    value: float


@dataclass(kw_only=True)
class AutoscalingContext:
    """The argument of a policy. Its loads and metrics cover the look-back period."""

    deployment_id: Any
    """It has `name` and `app_name`."""
    deployment_name: str
    app_name: str
    current_num_replicas: int
    target_num_replicas: int
    running_replicas: list[Any]
    """Each has a `unique_id`."""
    total_num_requests: float
    total_queued_requests: float
    aggregated_metrics: dict[str, dict[Any, float]]
    """What `record_autoscaling_stats` has returned, by name and then by replica."""
    raw_metrics: dict[str, dict[Any, list[TimeStampedValue]]]
    capacity_adjusted_min_replicas: int
    capacity_adjusted_max_replicas: int
    policy_state: dict[str, Any]
    """What the policy returned last time."""
    last_scale_up_time: float | None
    last_scale_down_time: float | None
    current_time: float
    config: Any
    """The deployment's `AutoscalingConfig`."""

    @property
    def total_running_requests(self) -> float:
        return max(0, self.total_num_requests - self.total_queued_requests)
