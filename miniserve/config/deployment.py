"""The options of a deployment, and those under its `ray_actor_options`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.autoscaling import AutoscalingConfig
from miniserve.config.base import Options
from miniserve.config.errors import fault
from miniserve.config.fields import MAX_REPLICAS, Amount, Float, Int, Json, Name, _no_bool, _option
from miniserve.config.logs import LoggingConfig
from miniserve.config.runtime_env import RuntimeEnv


def _fraction(value: Any) -> Any:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    if is_percent or (isinstance(_no_bool(value), int | float) and not 0 < value <= 1):
        raise ValueError("should be a fraction above 0 and at most 1 (20% is written 0.2)")
    return value


class ActorOptions(Options):
    """What one replica reserves."""

    place = "inside ray_actor_options"
    unsupported = UNSUPPORTED["ray_actor_options"]

    num_cpus: Amount | None = _option(None, "CPUs; unset, none, or 1 under --cluster.")
    num_gpus: Amount | None = _option(None, "GPUs: a fraction of one, or a whole number.")
    memory: Amount | None = _option(None, "Bytes of memory. They are counted, not enforced.")
    resources: dict[str, Amount] | None = _option(None, "Custom resources.")
    accelerator_type: str | None = _option(None, "Needs a node with `accelerator_type:NAME`.")
    runtime_env: RuntimeEnv | None = _option(None, "More env_vars, and pip in place of the app's.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.num_gpus and self.num_gpus > 1 and self.num_gpus % 1:
            raise fault("num_gpus", f"num_gpus above 1 must be whole, got {self.num_gpus}.")
        if self.runtime_env and self.runtime_env.working_dir:
            raise fault("runtime_env", "working_dir belongs in the application's runtime_env.")
        return self

    def demand(self, default_cpus: float = 0) -> dict[str, float]:
        """The reservation, under the names that nodes use."""
        cpus = default_cpus if self.num_cpus is None else self.num_cpus
        amounts = {"CPU": cpus, "GPU": self.num_gpus, "memory": self.memory}
        amounts |= self.resources or {}
        if self.accelerator_type:
            amounts[f"accelerator_type:{self.accelerator_type}"] = 0.001
        return {name: amount for name, amount in amounts.items() if amount}


class DeploymentConfig(Options):
    """The options of `@serve.deployment`, of `.options()` and of a deployment in a file."""

    place = "on a deployment, beside num_replicas"
    renamed: ClassVar = {
        "max_concurrent_queries": ("max_ongoing_requests",),
        "_autoscaling_config": ("autoscaling_config",),
    }
    unsupported = UNSUPPORTED["deployment"]

    name: Name | None = _option(None, "Unset, the name of the class or function.", restarts=True)
    num_replicas: int | Literal["auto"] | None = _option(
        1, "A fixed count, or `auto` to scale between 1 and 100."
    )
    autoscaling_config: AutoscalingConfig | None = _option(None, "Scale with the load.")
    max_ongoing_requests: Int = _option(
        5, "Calls that one replica runs at once; unset, at least twice the largest batch.", ge=1
    )
    max_queued_requests: Int = _option(
        -1, "Calls that may wait at each caller; -1 leaves only the memory limit.", ge=-1
    )
    user_config: Json = _option(None, "Handed to `reconfigure`, at the start and on each change.")
    ray_actor_options: ActorOptions | None = _option(None, "What to reserve.", restarts=True)
    max_replicas_per_node: Int | None = _option(None, "Spreads the replicas.", ge=1, le=100)
    rolling_update_percentage: Annotated[float, BeforeValidator(_fraction)] = _option(
        0.2, "The share of the replicas that one step of an update replaces.", gt=0, le=1
    )
    max_surge_percent: Int | None = _option(
        None, "Extra replicas in an update; unset, one step; 0 stops first.", ge=0, le=100
    )
    max_constructor_retry_count: Int = _option(3, "Failed starts in a row that fail it.", ge=1)
    progress_deadline_s: Float = _option(600.0, "A deploy fails after so long a standstill.", gt=0)
    rollback_window_s: Float = _option(60.0, "How long an update is watched afterwards.", ge=0)
    health_check_period_s: Float = _option(10.0, "The time between health checks.", gt=0)
    health_check_timeout_s: Float = _option(30.0, "A slower health check has failed.", gt=0)
    graceful_shutdown_timeout_s: Float = _option(20.0, "A draining replica's time limit.", ge=0)
    graceful_shutdown_wait_loop_s: Float = _option(
        2.0, "No effect: a replica exits as soon as its work ends.", ge=0
    )
    logging_config: LoggingConfig | None = _option(None, "Unset, the application's.")

    @field_validator("num_replicas", mode="before")
    @classmethod
    def _count(cls, value: Any) -> Any:
        if value is None or value == "auto":
            return value
        if not re.fullmatch(r"[1-9][0-9]*(\.0)?", str(value)) or float(value) > MAX_REPLICAS:
            raise ValueError(f"should be a whole number from 1 to {MAX_REPLICAS}, or 'auto'")
        return value

    @field_validator("max_queued_requests")
    @classmethod
    def _not_zero(cls, value: int) -> int:
        if value == 0:
            raise ValueError("should be -1, or at least 1")
        return value

    @model_validator(mode="before")
    @classmethod
    def _auto_bounds(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("num_replicas") != "auto":
            return values
        given = values.get("autoscaling_config")
        given = given.model_dump() if isinstance(given, AutoscalingConfig) else given
        if not isinstance(given, dict):
            return values
        return values | {"autoscaling_config": {"max_replicas": _AUTO.max_replicas} | given}

    @model_validator(mode="after")
    def _agree(self) -> Self:
        is_fixed = "num_replicas" in self.model_fields_set and isinstance(self.num_replicas, int)
        if is_fixed and self.autoscaling_config:
            raise fault(
                "num_replicas",
                f"num_replicas ({self.num_replicas}) fixes the count, and autoscaling_config "
                "varies it. Remove one of them.",
            )
        return self

    def with_overrides(self, values: Any, subject: str = "") -> Self:
        # A count given now replaces autoscaling chosen earlier, and the other way round.
        earlier = self.model_dump()
        if isinstance(values.get("num_replicas"), int):
            earlier.pop("autoscaling_config", None)
        elif values.get("autoscaling_config") and self.num_replicas != "auto":
            earlier.pop("num_replicas", None)
        return Options.with_overrides(self.parse(earlier), values, subject)

    @property
    def scaling(self) -> AutoscalingConfig | None:
        """The autoscaling in force, or None for a fixed count."""
        return self.autoscaling_config or (_AUTO if self.num_replicas == "auto" else None)

    @property
    def initial_count(self) -> int:
        """How many replicas a first deploy starts."""
        if scaling := self.scaling:
            return max(scaling.initial_replicas or 0, scaling.min_replicas)
        return self.num_replicas if isinstance(self.num_replicas, int) else 1


_AUTO = AutoscalingConfig(min_replicas=1, max_replicas=100)
