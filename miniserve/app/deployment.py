"""`Deployment` and `Application`, the objects with which a user describes what to serve.

`@serve.deployment` makes a `Deployment`, and its `bind` method makes an `Application`. Both are
plain descriptions, and nothing runs until the application is deployed.
"""

import inspect
from collections.abc import Mapping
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

from miniserve.config import AutoscalingConfig, BackpressureConfig, DeploymentConfig, LoggingConfig
from miniserve.exceptions import ConfigError

T = TypeVar("T", covariant=True, default=Any)
"""What a replica serves: an instance of the class, or the function."""
S = TypeVar("S")


class DeploymentOptions(TypedDict, total=False):
    """The keywords of `@serve.deployment` and `.options()`, for editors and type checkers.

    `DeploymentConfig` documents and validates them. A test checks that both have the same names.
    """

    name: str | None
    num_replicas: int | Literal["auto"] | None
    autoscaling_config: AutoscalingConfig | dict[str, Any] | None
    max_ongoing_requests: int
    max_queued_requests: int
    backpressure_config: BackpressureConfig | dict[str, Any] | None
    max_wait_s: float | None
    user_config: Any
    ray_actor_options: dict[str, Any] | None
    warm_start: Literal["libraries", "model", "off"]
    keep_warm_s: float
    max_replicas_per_node: int | None
    rolling_update_percentage: float
    max_surge_percent: int | None
    max_constructor_retry_count: int
    progress_deadline_s: float
    rollback_window_s: float
    rollback_on_errors: bool
    max_latency_ratio: float | None
    health_check_period_s: float
    health_check_timeout_s: float
    max_replica_memory: float | str | None
    graceful_shutdown_timeout_s: float
    graceful_shutdown_wait_loop_s: float
    logging_config: LoggingConfig | dict[str, Any] | None


def refuse_none_as_limit(options: Mapping[str, object], subject: str) -> None:
    """In code, None for these options could be meant as "no limit". Ray Serve refuses it too."""
    for name in ("max_ongoing_requests", "rolling_update_percentage"):
        if name in options and options[name] is None:
            message = f"{name} should be a number, got None. Leave it out for the default."
            raise ConfigError(f"{subject}: {message}", [name])


# Stored pickles hold instances of this class: keep the names of its attributes.
class Deployment(Generic[T]):
    """A class or a function, with the options for serving it. `@serve.deployment` makes one.

        app = Model.options(num_replicas=4).bind("weights.pt")
        serve.run(app)

    The properties give the options as the code sets them, without a config file's overrides.
    """

    def __init__(self, func_or_class: Any, config: DeploymentConfig) -> None:
        self.func_or_class = func_or_class
        """The undecorated class or function, for a test that needs no server."""
        self._config = config

    @property
    def name(self) -> str:
        """The `name` option, or else the name of the class or function."""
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
        if options is None:
            return {}
        return options.model_dump()

    def options(self, **options: Unpack[DeploymentOptions]) -> "Deployment[T]":
        """Return a copy of this deployment with the given options changed and the others kept.

        Raises TypeError for an unknown option, and ConfigError for an invalid value.
        """
        subject = f"deployment {self.name}"
        refuse_none_as_limit(options, subject)
        config = self._config.with_overrides(options, subject)
        return Deployment(self.func_or_class, config)

    def bind(self, *args: Any, **kwargs: Any) -> "Application[T]":
        """Return an application whose replicas call the constructor with these arguments.

            app = Pipeline.bind(Tokenizer.bind(), threshold=0.5)

        An application among the arguments, also inside a container or an object, is deployed too
        and reaches the constructor as a `DeploymentHandle`. One that is used twice is deployed
        once. Raises TypeError if a function is given arguments.
        """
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


# Stored pickles hold instances of this class: keep the names of its fields.
@dataclass(frozen=True, eq=False)
class Application(Generic[T]):
    """A deployment with its constructor's arguments. `Deployment.bind` makes one.

    Deploy it with `serve.run` or `miniserve run`, and its deployment is the ingress. Or pass it to
    the `bind` of another deployment, which then gets a handle to it.
    """

    _deployment: Deployment[T]
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    def __repr__(self) -> str:
        return f"Application({self._deployment.name!r})"


class DecoratedClass(type):
    """The metaclass that `miniserve.mypy` gives to a class that has `@serve.deployment`.

    mypy then accepts `Model.bind()` and `Model.options()`. It is not used at run time.
    """

    name: str
    func_or_class: Any
    if TYPE_CHECKING:

        def options(cls: type[S], **options: Unpack[DeploymentOptions]) -> Deployment[S]: ...
        def bind(cls: type[S], *args: Any, **kwargs: Any) -> Application[S]: ...
