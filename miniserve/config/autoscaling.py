"""The options under `autoscaling_config`."""

from typing import ClassVar, Self

from pydantic import model_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.errors import fault
from miniserve.config.fields import MAX_REPLICAS, Float, Int, _option


class AutoscalingConfig(Options):
    """Bounds on the replica count, and the knobs of one of the two policies."""

    place = "inside autoscaling_config"
    renamed: ClassVar = {
        "target_num_ongoing_requests_per_replica": ("target_ongoing_requests",),
        "upscale_smoothing_factor": ("upscaling_factor",),
        "downscale_smoothing_factor": ("downscaling_factor",),
        "smoothing_factor": ("upscaling_factor", "downscaling_factor"),
    }
    unsupported = UNSUPPORTED["autoscaling_config"]
    _target_knobs: ClassVar = (
        "target_ongoing_requests",
        "upscale_delay_s",
        "downscale_delay_s",
        "downscale_to_zero_delay_s",
        "upscaling_factor",
        "downscaling_factor",
        "look_back_period_s",
    )

    min_replicas: Int = _option(1, "The fewest replicas; 0 lets an idle deployment stop.", ge=0)
    max_replicas: Int = _option(1, "The most replicas.", ge=1, le=MAX_REPLICAS)
    initial_replicas: Int | None = _option(None, "The first count; unset, the minimum.", ge=0)
    min_active_replicas: Int | None = _option(None, "A floor while there is traffic.", ge=1)
    target_wait_s: Float = _option(1.0, "Adaptive: keep 99% of queue waits below this.", gt=0)
    target_ongoing_requests: Float = _option(2.0, "Target: requests in flight a replica.", gt=0)
    upscale_delay_s: Float = _option(30.0, "Target: how long a rise must be wished.", ge=0)
    downscale_delay_s: Float = _option(600.0, "Target: how long a fall must be wished.", ge=0)
    downscale_to_zero_delay_s: Float | None = _option(
        None, "Target: the delay for the last replica; unset, downscale_delay_s.", ge=0
    )
    upscaling_factor: Float | None = _option(
        None, "Target: the share of the gap that one rise closes; unset, all.", gt=0
    )
    downscaling_factor: Float | None = _option(
        None, "Target: the share of the gap that one fall closes; unset, all.", gt=0
    )
    look_back_period_s: Float | None = _option(
        None, "Target: the averaging window; unset, the shorter delay within 1 to 30 s.", gt=0
    )
    metrics_interval_s: Float | None = _option(
        None, "No effect: routers report four times a second.", gt=0
    )

    @property
    def is_adaptive(self) -> bool:
        return not self._target_knobs_set()

    def _target_knobs_set(self) -> list[str]:
        given = self.model_fields_set
        return [
            key for key in self._target_knobs if key in given and getattr(self, key) is not None
        ]

    @model_validator(mode="after")
    def _agree(self) -> Self:
        low, high = self.min_replicas, self.max_replicas
        if low > high:
            raise fault("min_replicas", f"min_replicas ({low}) is above max_replicas ({high}).")
        for key in ("initial_replicas", "min_active_replicas"):
            if (count := getattr(self, key)) is not None and not low <= count <= high:
                bounds = f"min_replicas ({low}) and max_replicas ({high})"
                raise fault(key, f"{key} ({count}) is not between {bounds}.")
        if "target_wait_s" in self.model_fields_set and (knobs := self._target_knobs_set()):
            raise fault(
                "target_wait_s",
                f"target_wait_s tunes the adaptive policy, but {knobs[0]} selects the target "
                "policy. Remove one of them.",
            )
        return self
