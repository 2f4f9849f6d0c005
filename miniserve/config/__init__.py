"""Every option, declared once: its default, its range, its help and what changing it restarts."""

import enum
import ipaddress
import json
import re
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from miniserve._unsupported import UNSUPPORTED, missing_name_error
from miniserve.config.base import Options, fault

__all__ = ["AutoscalingConfig", "HTTPOptions", "LoggingConfig", "ProxyLocation"]

MAX_REPLICAS = 100_000


def _option(default: Any, help: str, *, restarts: bool = False, **bounds: Any) -> Any:
    return Field(default, description=help, json_schema_extra={"restarts": restarts}, **bounds)


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _fraction(value: Any) -> Any:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    if is_percent or (isinstance(_no_bool(value), int | float) and not 0 < value <= 1):
        raise ValueError("should be a fraction above 0 and at most 1 (20% is written 0.2)")
    return value


def _name(value: str) -> str:
    if not value or len(value) > 200 or "#" in value or not value.isprintable():
        raise ValueError("should be 1 to 200 printable characters, without '#'")
    return value


def _prefix(value: str) -> str:
    if not value.startswith("/") or (value != "/" and value.endswith("/")):
        raise ValueError("should begin with '/' and not end with one")
    if re.search(r"[{}?#]", value) or not value.isprintable():
        raise ValueError("should be a plain path, without braces, '?' or '#'")
    return value


def _as_text(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"should be something that JSON can encode ({error})") from None


Int = Annotated[int, BeforeValidator(_no_bool)]
Float = Annotated[float, BeforeValidator(_no_bool)]
Amount = Annotated[Float, Field(ge=0)]
Name = Annotated[str, AfterValidator(_name)]
Json = Annotated[Any, AfterValidator(_as_json)]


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


class RuntimeEnv(Options):
    """The environment of an application's processes."""

    place = "inside runtime_env"
    unsupported = UNSUPPORTED["runtime_env"]

    env_vars: dict[
        Annotated[str, Field(pattern=r"^[^=\x00]+$")],
        Annotated[str, Field(pattern=r"^[^\x00]*$"), BeforeValidator(_as_text)],
    ] = _option({}, "Environment variables. Their values appear in no status or log.")
    working_dir: str | None = _option(None, "A folder, copied to every node, to run in.")
    pip: list[str] | str = _option([], "Requirements, or a file of them, for a cached environment.")

    @field_validator("pip", mode="before")
    @classmethod
    def _packages(cls, value: Any) -> Any:
        return value["packages"] if isinstance(value, dict) and [*value] == ["packages"] else value

    @field_validator("working_dir")
    @classmethod
    def _local(cls, value: str | None) -> str | None:
        if value and "://" in value:
            raise ValueError("should be a local folder (fetch a remote URI first)")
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


class LoggingConfig(Options):
    """How replicas log."""

    place = "inside logging_config"
    unsupported = UNSUPPORTED["logging_config"]

    encoding: Literal["TEXT", "JSON"] = _option("TEXT", "Lines of text, or of JSON.")
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | int = _option(
        "INFO", "The lowest level that is written."
    )
    enable_access_log: bool = _option(False, "Log a line for each call.")
    additional_log_standard_attrs: list[str] = _option([], "More LogRecord fields, for JSON.")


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


class ProxyLocation(enum.StrEnum):
    """Which nodes take HTTP."""

    EveryNode = "EveryNode"
    HeadOnly = "HeadOnly"
    Disabled = "Disabled"


class HTTPOptions(Options):
    """The proxies. Options marked as restarting take effect when the instance starts."""

    place = "inside http_options"
    unsupported = UNSUPPORTED["http_options"]

    host: str = _option("127.0.0.1", "The address to listen on.", restarts=True)
    port: Int = _option(8000, "The port; 0 picks a free one.", restarts=True, ge=0, le=65535)
    root_path: str = _option("", "The path under which another proxy mounts this one.")
    request_timeout_s: Amount | None = _option(None, "Queue time included; then 408. 0 is none.")
    keep_alive_timeout_s: Amount = _option(90.0, "An idle connection is closed after this.")
    read_timeout_s: Float = _option(
        30.0, "For a request's headers, and between pieces of its body; then 408.", gt=0
    )
    max_header_bytes: Int = _option(2**16, "The request line and headers; more is 431.", ge=256)
    max_body_bytes: Int = _option(2**32, "A body, or a WebSocket message; more is 413.", ge=0)
    max_connections: Int = _option(20_000, "Open connections a proxy; more get 503.", ge=1)
    max_queued_bytes: Int = _option(2**28, "Waiting requests a deployment; more is 503.", ge=1)
    trusted_proxies: list[str] = _option([], "Networks whose X-Forwarded-* headers are believed.")
    ssl_certfile: str | None = _option(None, "Serve HTTPS with this certificate.", restarts=True)
    ssl_keyfile: str | None = _option(None, "The certificate's key.", restarts=True)
    ssl_keyfile_password: str | None = _option(None, "The key's password.", restarts=True)
    ssl_ca_certs: str | None = _option(None, "Further certificate authorities.", restarts=True)

    @field_validator("trusted_proxies")
    @classmethod
    def _networks(cls, values: list[str]) -> list[str]:
        try:
            return [str(ipaddress.ip_network(value, strict=False)) for value in values]
        except ValueError:
            raise ValueError("should hold addresses or networks, such as 10.0.0.0/8") from None

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise fault("ssl_certfile", "give both ssl_certfile and ssl_keyfile, or neither.")
        return self


class ApplicationConfig(Options):
    """One entry under `applications` in a config file."""

    place = "on an application"
    unsupported = UNSUPPORTED["application"]

    name: Name = _option("default", "Unique in the instance.")
    route_prefix: Annotated[str, AfterValidator(_prefix)] | None = _option(
        "/", "The path that it serves; null for no HTTP."
    )
    import_path: str = _option(
        ..., "`module:attribute`: an application, or a function that builds one.", restarts=True
    )
    args: dict[str, Json] = _option({}, "The argument of that function.", restarts=True)
    runtime_env: RuntimeEnv = _option(RuntimeEnv(), "Its processes' environment.", restarts=True)
    deployments: list[DeploymentConfig] = _option([], "By name, options that replace the code's.")
    logging_config: LoggingConfig | None = _option(None, "Unset, the file's.")

    @model_validator(mode="after")
    def _named_once(self) -> Self:
        seen: set[str] = set()
        for index, override in enumerate(self.deployments):
            if override.name is None:
                raise fault("deployments", "each entry under deployments needs a name.", index)
            if override.name in seen:
                raise fault("deployments", f"deployment {override.name} is listed twice.", index)
            seen.add(override.name)
        return self


class ServeConfig(Options):
    """A config file, and the body of the REST API's PUT."""

    place = "at the top of the file"
    unsupported = UNSUPPORTED["config file"]

    proxy_location: ProxyLocation = _option(
        ProxyLocation.EveryNode, "EveryNode, HeadOnly or Disabled.", restarts=True
    )
    http_options: HTTPOptions = _option(HTTPOptions(), "The proxies.")
    logging_config: LoggingConfig | None = _option(None, "For applications without their own.")
    applications: list[ApplicationConfig] = _option(..., "What to serve.")
    config_id: str | None = _option(None, "A label of your own. It has no effect.")

    @model_validator(mode="after")
    def _no_clash(self) -> Self:
        for key in ("name", "route_prefix"):
            seen: Counter[str] = Counter()
            for index, app in enumerate(self.applications):
                seen[value := getattr(app, key)] += 1
                if value is not None and seen[value] > 1:
                    text = f"two applications have the {key} {value!r}. Give each its own."
                    raise fault("applications", text, index, key)
        return self


class NodeTypeConfig(Options):
    """One entry under `node_types` in a --cluster file."""

    resources: dict[str, Amount] = _option(..., "What one node offers, such as `{CPU: 4}`.")
    max_nodes: Int = _option(..., "The most nodes of this type.", ge=0)
    min_nodes: Int = _option(0, "The fewest.", ge=0)
    node_selector: dict[str, str] = _option({}, "Kubernetes: labels of the machines to run on.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.min_nodes > self.max_nodes:
            text = f"min_nodes ({self.min_nodes}) is above max_nodes ({self.max_nodes})."
            raise fault("min_nodes", text)
        return self


class ClusterConfig(Options):
    """A --cluster file."""

    provider: Literal["local", "kubernetes"] = _option("local", "Where nodes come from.")
    node_types: dict[
        Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$")], NodeTypeConfig
    ] = _option(..., "The kinds of node that may be launched, by lower-case name.")
    upscaling_speed: Float = _option(0.2, "Pending launches as a share of running nodes.", gt=0)
    idle_timeout_s: Amount = _option(60.0, "An empty node is removed after this.")
    launch_timeout_s: Float = _option(300.0, "A node that has not joined by then failed.", gt=0)
    boot_s: Amount = _option(30.0, "For `simulate`: how long a node takes to join.")
    name: str = _option(
        "miniserve",
        "Kubernetes: how the names of its objects begin.",
        pattern=r"^[a-z]([a-z0-9-]{0,22}[a-z0-9])?$",
    )
    namespace: str = _option(
        "default",
        "Kubernetes: where the pods run.",
        pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$",
    )
    image: str = _option("miniserve", "Kubernetes: the image of the head and the workers.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = _option(
        "IfNotPresent", "Kubernetes: when the image is pulled."
    )
    pod_spec: dict[str, Json] = _option({}, "Kubernetes: merged into every pod's spec.")
    container_spec: dict[str, Json] = _option({}, "Kubernetes: merged into every container.")


def options_that_restart(options: Options) -> dict[str, Any]:
    """The set options of a group that cannot change in place."""
    marked = {
        key
        for key, field in type(options).model_fields.items()
        if isinstance(field.json_schema_extra, dict) and field.json_schema_extra.get("restarts")
    }
    return {
        key: value
        for key, value in options.model_dump(mode="json").items()
        if key in marked and value not in (None, {})
    }


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
