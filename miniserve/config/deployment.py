"""The options of a deployment, and those under its `ray_actor_options`."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    TypeAdapter,
    field_validator,
    model_validator,
)

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.autoscaling import AutoscalingConfig
from miniserve.config.base import Options
from miniserve.config.errors import all_of, option_error
from miniserve.config.fields import (
    MAX_REPLICAS,
    Amount,
    Float,
    Int,
    Json,
    Name,
    option,
    reject_bool,
)
from miniserve.config.logs import LoggingConfig
from miniserve.config.routing import BackpressureConfig
from miniserve.config.runtime_env import RuntimeEnv

# What `num_replicas="auto"` means.
AUTO_SCALING = AutoscalingConfig(min_replicas=1, max_replicas=100)

# A replica needs a node that has its accelerator type, but does not use that resource up. It
# reserves a token amount, so that 1,000 replicas fit into one unit.
_ACCELERATOR_DEMAND = 0.001
# No Python process is this small, so a lower limit was meant in another unit.
_MIN_MEMORY_LIMIT = 10**6


def check_fraction(value: Any) -> Any:
    """Explain how to write a fraction to someone who gave a percentage, such as 20 or "20%"."""
    reject_bool(value)
    has_percent_sign = isinstance(value, str) and value.strip().endswith("%")
    is_out_of_range = isinstance(value, int | float) and not 0 < value <= 1
    if has_percent_sign or is_out_of_range:
        raise ValueError("should be a fraction above 0 and at most 1 (20% is written 0.2)")
    return value


def parse_memory_limit(value: Any) -> int:
    """The bytes in a number, or in text such as "512MiB"."""
    advice = "should be a number of bytes, or a size such as '512MiB' or '2GB', of at least 1MB"
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except (ValueError, OverflowError):
        raise ValueError(advice) from None
    if size < _MIN_MEMORY_LIMIT:
        raise ValueError(advice)
    return size


class ActorOptions(Options):
    """What one replica reserves."""

    place = "inside ray_actor_options"
    unsupported = UNSUPPORTED["ray_actor_options"]

    num_cpus: Amount | None = option(
        None, "The CPUs to reserve. If unset, 0, or 1 in an instance started with --cluster."
    )
    num_gpus: Amount | None = option(
        None, "The GPUs to reserve: a fraction of one device, or a whole number of devices."
    )
    memory: Amount | None = option(
        None, "The bytes of memory to reserve. For a limit, see max_replica_memory."
    )
    resources: dict[str, Amount] | None = option(
        None, "The amounts of custom resources to reserve, by name."
    )
    accelerator_type: str | None = option(
        None, "Run only on nodes that have the resource `accelerator_type:NAME`."
    )
    runtime_env: RuntimeEnv | None = option(
        None, "Adds to the application's env_vars, and replaces its pip."
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        problems = []
        gpus = self.num_gpus
        if gpus is not None and gpus > 1 and gpus % 1 != 0:
            message = f"num_gpus above 1 must be whole, got {gpus}."
            problems.append(option_error(["num_gpus"], message))
        for name in ("working_dir", "py_modules", "excludes"):
            if self.runtime_env and getattr(self.runtime_env, name):
                message = f"{name} belongs in the application's runtime_env."
                problems.append(option_error(["runtime_env"], message))
        if problems:
            raise all_of(problems)
        return self

    def demand(self, default_cpus: float = 0) -> dict[str, float]:
        """The resources that one replica reserves, under the names that nodes use for them."""
        amounts = {"CPU": self.num_cpus, "GPU": self.num_gpus, "memory": self.memory}
        if self.num_cpus is None:
            amounts["CPU"] = default_cpus
        if self.resources:
            amounts.update(self.resources)
        if self.accelerator_type:
            amounts[f"accelerator_type:{self.accelerator_type}"] = _ACCELERATOR_DEMAND
        return {name: amount for name, amount in amounts.items() if amount}


class DeploymentConfig(Options):
    """The options of `@serve.deployment`, of `.options()` and of a deployment in a file."""

    place = "on a deployment, beside num_replicas"
    renamed: ClassVar = {
        "max_concurrent_queries": ("max_ongoing_requests",),
        "_autoscaling_config": ("autoscaling_config",),
    }
    unsupported = UNSUPPORTED["deployment"]

    name: Name | None = option(
        None, "The deployment's name. If unset, the name of the class or function.", restarts=True
    )
    num_replicas: int | Literal["auto"] | None = option(
        1, "A fixed count, or `auto` to scale between 1 and 100."
    )
    autoscaling_config: AutoscalingConfig | None = option(
        None, "Options for scaling the replica count with the load."
    )
    max_ongoing_requests: Int = option(
        5,
        "The calls that one replica runs at once. If unset, at least twice the largest batch size.",
        ge=1,
    )
    max_queued_requests: Int = option(
        -1,
        "The calls that may be queued at each caller. With -1, only max_queued_bytes applies.",
        ge=-1,
    )
    backpressure_config: BackpressureConfig | None = option(
        None, "The status and the Retry-After of a request that the queue refuses."
    )
    max_wait_s: Float | None = option(
        None,
        "How long a call may wait in the queue before it is refused. If unset, calls are refused "
        "only while clients give up waiting.",
        gt=0,
    )
    user_config: Json = option(None, "Passed to `reconfigure`, at the start and on each change.")
    ray_actor_options: ActorOptions | None = option(None, "What a replica reserves.", restarts=True)
    warm_start: Literal["libraries", "model", "off"] = option(
        "libraries",
        "What a new replica is forked from: a template that has imported the installed libraries, "
        "one in which the constructor has run too, or none.",
        restarts=True,
    )
    keep_warm_s: Float = option(
        900.0, "How long a template stays on a node after its last replica there.", ge=0
    )
    max_replicas_per_node: Int | None = option(
        None, "The maximum number of replicas on one node.", ge=1, le=100
    )
    rolling_update_percentage: Annotated[float, BeforeValidator(check_fraction)] = option(
        0.2, "The share of the replicas that one step of an update replaces.", gt=0, le=1
    )
    max_surge_percent: Int | None = option(
        None,
        "The extra replicas during an update, in percent. If unset, one step. With 0, old "
        "replicas stop before new ones start.",
        ge=0,
        le=100,
    )
    max_constructor_retry_count: Int = option(
        3, "The deployment fails after this many failed starts in a row.", ge=1
    )
    progress_deadline_s: Float = option(
        600.0, "A deploy fails after this long without progress.", gt=0
    )
    rollback_window_s: Float = option(
        60.0, "How long after an update its crashes and errors still cause a rollback.", ge=0
    )
    rollback_on_errors: bool = option(
        True, "Roll an update back if clearly more of its requests fail than the old version's."
    )
    max_latency_ratio: Float | None = option(
        None,
        "Roll an update back if its median service time is clearly above this multiple of the old "
        "version's. If unset, a slower version only causes a warning.",
        gt=1,
    )
    health_check_period_s: Float = option(10.0, "The time between health checks.", gt=0)
    health_check_timeout_s: Float = option(
        30.0,
        "A health check fails if it takes longer than this. A replica is stuck if calls whose "
        "callers have left hold all its slots for this long.",
        gt=0,
    )
    max_replica_memory: Annotated[int, BeforeValidator(parse_memory_limit)] | None = option(
        None,
        "A replica is replaced if it and its child processes use more memory than this: bytes, or "
        "a size such as `512MiB` or `2GB`.",
    )
    graceful_shutdown_timeout_s: Float = option(
        20.0,
        "How long a replica may take to drain. If unset, an automatic scale-down first waits up to "
        "an hour for running requests.",
        ge=0,
    )
    graceful_shutdown_wait_loop_s: Float = option(
        2.0, "No effect: a replica exits as soon as its work ends.", ge=0
    )
    logging_config: LoggingConfig | None = option(
        None, "How replicas log. If unset, the application's logging_config."
    )

    @field_validator("num_replicas", mode="before")
    @classmethod
    def _check_count(cls, value: Any) -> Any:
        if value is None or value == "auto":
            return value
        # Matching the text accepts 2, 2.0 and "2", and refuses True.
        is_positive_integer = re.fullmatch(r"[1-9][0-9]*(\.0)?", str(value))
        if not is_positive_integer or float(value) > MAX_REPLICAS:
            raise ValueError(f"should be a whole number from 1 to {MAX_REPLICAS}, or 'auto'")
        return value

    @field_validator("warm_start", mode="before")
    @classmethod
    def _accept_false(cls, value: Any) -> Any:
        """A YAML 1.1 tool reads a bare `off` as false."""
        return "off" if value is False else value

    @field_validator("max_queued_requests")
    @classmethod
    def _check_not_zero(cls, value: int) -> int:
        if value == 0:
            raise ValueError("should be -1, or at least 1")
        return value

    @model_validator(mode="before")
    @classmethod
    def _add_auto_maximum(cls, values: Any) -> Any:
        """Beside `num_replicas="auto"`, max_replicas defaults to that of `AUTO_SCALING`."""
        if not isinstance(values, dict) or values.get("num_replicas") != "auto":
            return values
        scaling = values.get("autoscaling_config")
        if isinstance(scaling, AutoscalingConfig):
            scaling = scaling.model_dump()
        if not isinstance(scaling, dict):
            return values
        if scaling.get("max_replicas") is None:
            scaling = scaling | {"max_replicas": AUTO_SCALING.max_replicas}
        return values | {"autoscaling_config": scaling}

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_scaling(cls, values: Any) -> Any:
        """Beside a fixed count, an empty autoscaling_config asks for nothing."""
        if not isinstance(values, dict) or not isinstance(values.get("num_replicas"), int):
            return values
        if values.get("autoscaling_config") == {}:
            return values | {"autoscaling_config": None}
        return values

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        is_fixed = "num_replicas" in self.model_fields_set and isinstance(self.num_replicas, int)
        if is_fixed and self.autoscaling_config:
            raise option_error(
                ["num_replicas"],
                f"num_replicas ({self.num_replicas}) fixes the count, and autoscaling_config "
                "varies it. Remove one of them.",
            )
        return self

    def with_overrides(self, values: Any, subject: str = "") -> Self:
        """As for any group, except that a fixed count and autoscaling replace each other."""
        kept = self.model_dump()
        if isinstance(values.get("num_replicas"), int):
            kept.pop("autoscaling_config", None)
        elif values.get("autoscaling_config") and self.num_replicas != "auto":
            kept.pop("num_replicas", None)
        return Options.with_overrides(self.parse(kept), values, subject)

    @property
    def scaling(self) -> AutoscalingConfig | None:
        """The autoscaling options that apply, or None for a fixed count."""
        if self.autoscaling_config is not None:
            return self.autoscaling_config
        if self.num_replicas == "auto":
            return AUTO_SCALING
        return None

    @property
    def initial_count(self) -> int:
        """How many replicas a first deploy starts."""
        scaling = self.scaling
        if scaling is not None:
            return max(scaling.initial_replicas or 0, scaling.min_replicas)
        if isinstance(self.num_replicas, int):
            return self.num_replicas
        return 1
