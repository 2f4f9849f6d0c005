"""`@serve.deployment`, and the applications that are bound from deployments."""

import inspect
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NoReturn,
    TypedDict,
    Unpack,
)

from typing_extensions import TypeVar

from miniserve.config import AutoscalingConfig, DeploymentConfig, LoggingConfig

T = TypeVar("T", covariant=True, default=Any)
"""What a replica serves: an instance of the class, or the function."""
S = TypeVar("S")


class DeploymentOptions(TypedDict, total=False):
    """For editors and type checkers. A test holds it to DeploymentConfig."""

    name: str | None
    num_replicas: int | Literal["auto"] | None
    autoscaling_config: AutoscalingConfig | dict[str, Any] | None
    max_ongoing_requests: int
    max_queued_requests: int
    user_config: Any
    ray_actor_options: dict[str, Any] | None
    max_replicas_per_node: int | None
    rolling_update_percentage: float
    max_surge_percent: int | None
    max_constructor_retry_count: int
    progress_deadline_s: float
    rollback_window_s: float
    health_check_period_s: float
    health_check_timeout_s: float
    graceful_shutdown_timeout_s: float
    graceful_shutdown_wait_loop_s: float
    logging_config: LoggingConfig | dict[str, Any] | None


class Deployment(Generic[T]):
    """A class or a function, with the options to serve it by."""

    def __init__(self, func_or_class: Any, config: DeploymentConfig) -> None:
        self.func_or_class = func_or_class
        self._config = config

    @property
    def name(self) -> str:
        return self._config.name or str(self.func_or_class.__name__)

    @property
    def num_replicas(self) -> int | Literal["auto"] | None:
        return self._config.num_replicas

    @property
    def user_config(self) -> Any:
        return self._config.user_config

    @property
    def max_ongoing_requests(self) -> int:
        return self._config.max_ongoing_requests

    @property
    def max_queued_requests(self) -> int:
        return self._config.max_queued_requests

    @property
    def ray_actor_options(self) -> dict[str, Any]:
        options = self._config.ray_actor_options
        return options.model_dump() if options else {}

    def options(self, **options: Unpack[DeploymentOptions]) -> "Deployment[T]":
        """A copy in which the given options replace the present ones."""
        config = self._config.with_overrides(options, f"deployment {self.name}")
        return Deployment(self.func_or_class, config)

    def bind(self, *args: Any, **kwargs: Any) -> "Application[T]":
        """Give the constructor's arguments. An Application among them becomes a handle."""
        if (args or kwargs) and not inspect.isclass(self.func_or_class):
            raise TypeError(f"{self.name} is a function, so it has no constructor to bind to.")
        return Application(self, args, kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(
            f"{self.name} is a deployment and cannot be called. Serve {self.name}.bind(...), or "
            f"use {self.name}.func_or_class for the plain object."
        )

    def __repr__(self) -> str:
        return f"Deployment({self.name!r})"


@dataclass(frozen=True, eq=False)
class Application(Generic[T]):
    """A deployment with its arguments: what `serve.run` and `miniserve run` take."""

    _deployment: Deployment[T]
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    def __repr__(self) -> str:
        return f"Application({self._deployment.name!r})"


class DecoratedClass(type):
    """Never used at run time: it is how the mypy plugin shows a class that is a Deployment."""

    name: str
    func_or_class: Any
    if TYPE_CHECKING:

        def options(cls: type[S], **options: Unpack[DeploymentOptions]) -> Deployment[S]: ...
        def bind(cls: type[S], *args: Any, **kwargs: Any) -> Application[S]: ...
