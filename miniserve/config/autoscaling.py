"""The options under `autoscaling_config`. The policies are in `policy/autoscaling/`."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator
from pydantic_core import PydanticCustomError

from miniserve.config.base import Options
from miniserve.config.custom_policy import AutoscalingPolicy
from miniserve.config.errors import all_of, option_error
from miniserve.config.fields import MAX_REPLICAS, Float, Int, option

# Setting any of these selects the target policy.
_TARGET_POLICY_OPTIONS = (
    "target_ongoing_requests",
    "upscale_delay_s",
    "downscale_delay_s",
    "downscale_to_zero_delay_s",
    "upscaling_factor",
    "downscaling_factor",
    "look_back_period_s",
    "aggregation_function",
    "policy",
)


class AutoscalingConfig(Options):
    """Bounds on the replica count, and the options of either the adaptive or the target policy."""

    place = "inside autoscaling_config"
    renamed: ClassVar = {
        "target_num_ongoing_requests_per_replica": ("target_ongoing_requests",),
        "upscale_smoothing_factor": ("upscaling_factor",),
        "downscale_smoothing_factor": ("downscaling_factor",),
        "_policy": ("policy",),
        "smoothing_factor": ("upscaling_factor", "downscaling_factor"),
    }
    dropped_when_idle = ("policy", "_policy", "aggregation_function")

    min_replicas: Int = option(
        1, "The minimum replica count. With 0, an idle deployment runs no replicas.", ge=0
    )
    max_replicas: Int = option(1, "The maximum replica count.", ge=1, le=MAX_REPLICAS)
    initial_replicas: Int | None = option(
        None,
        "The replica count at the first deploy, and at one that raises it. If unset, min_replicas.",
        ge=0,
    )
    min_active_replicas: Int | None = option(
        None, "The minimum replica count while there is traffic.", ge=1
    )
    target_wait_s: Float = option(
        1.0, "Adaptive policy: keep 99% of queue waits below this time.", gt=0
    )
    target_ongoing_requests: Float = option(
        2.0, "Target policy: requests in flight per replica.", gt=0
    )
    upscale_delay_s: Float = option(
        30.0, "Target policy: how long more replicas must be needed before they are added.", ge=0
    )
    downscale_delay_s: Float = option(
        600.0, "Target policy: how long replicas must be in excess before they are removed.", ge=0
    )
    downscale_to_zero_delay_s: Float | None = option(
        None,
        "Target policy: the idle time before the last replica stops. If unset, downscale_delay_s.",
        ge=0,
    )
    upscaling_factor: Float | None = option(
        None,
        "Target policy: the share of the missing replicas that one step adds. If unset, all.",
        gt=0,
    )
    downscaling_factor: Float | None = option(
        None,
        "Target policy: the share of the excess replicas that one step removes. If unset, all.",
        gt=0,
    )
    look_back_period_s: Float | None = option(
        None,
        "Target policy: the period over which the load is averaged. If unset, the shorter "
        "delay, kept within 1 to 30 s.",
        gt=0,
    )
    # Not the enum itself, which an earlier release could not unpickle.
    aggregation_function: Annotated[Literal["mean", "max", "min"], BeforeValidator(str)] = option(
        "mean", "Target policy: how the load over that period becomes one number."
    )
    policy: AutoscalingPolicy | None = option(
        None, "Your own function for the desired count. The target policy's delays apply to it."
    )
    metrics_interval_s: Float | None = option(
        None, "No effect: routers report four times a second.", gt=0
    )

    @property
    def is_adaptive(self) -> bool:
        """True if the adaptive policy applies, because no option of the target policy is set."""
        return not self._target_options_set()

    def _target_options_set(self) -> list[str]:
        keys_set = self.model_fields_set
        return [
            key
            for key in _TARGET_POLICY_OPTIONS
            if key in keys_set and getattr(self, key) is not None
        ]

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        problems = [*self._count_conflicts(), *self._policy_conflicts()]
        if problems:
            raise all_of(problems)
        return self

    def _count_conflicts(self) -> Iterator[PydanticCustomError]:
        bounds = ("min_replicas", "max_replicas")
        minimum = f"min_replicas ({self.min_replicas})"
        maximum = f"max_replicas ({self.max_replicas})"
        if self.min_replicas > self.max_replicas:
            yield option_error(["min_replicas"], f"{minimum} is above {maximum}.", bounds)
            return
        for key in ("initial_replicas", "min_active_replicas"):
            count = getattr(self, key)
            if count is not None and not self.min_replicas <= count <= self.max_replicas:
                message = f"{key} ({count}) is not between {minimum} and {maximum}."
                yield option_error([key], message, bounds)

    def _policy_conflicts(self) -> Iterator[PydanticCustomError]:
        target_options = self._target_options_set()
        if target_options and "target_wait_s" in self.model_fields_set:
            yield option_error(
                ["target_wait_s"],
                f"target_wait_s tunes the adaptive policy, but {target_options[0]} selects the "
                "target policy. Remove one of them.",
            )
