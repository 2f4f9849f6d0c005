"""The errors that miniserve raises. All derive from `MiniserveError`.

The caller of a handle gets a deployment's exception as an instance of that exception's own class,
with the remote traceback in its text. Only one that cannot be pickled becomes a `MiniserveError`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from miniserve._unsupported import missing_name_error

__all__ = [
    "BackPressureError",
    "ConfigError",
    "DeployFailedError",
    "DeploymentUnavailableError",
    "MiniserveError",
    "RayServeException",
    "ReplicaDiedError",
    "RequestCancelledError",
    "gRPCStatusError",
]


class MiniserveError(Exception):
    """The base class of miniserve's errors. It is also raised where no subclass applies."""

    @property
    def message(self) -> str:
        """The same as `str(error)`."""
        return str(self)


RayServeException = MiniserveError
"""The name of the base class in Ray Serve, for programs that catch it."""


class ConfigError(MiniserveError, ValueError):
    """An option, a file or a target is wrong. Nothing was changed.

    `path` holds the keys and indexes that lead to the fault, for finding its line in a file. If
    there are several faults, the message lists them all, and `path` is that of the first.
    """

    _parts: "tuple[ConfigError, ...]" = ()

    def __init__(self, message: str, path: Sequence[str | int] = ()) -> None:
        super().__init__(message)
        self.path = tuple(path)

    @property
    def problems(self) -> "tuple[ConfigError, ...]":
        """An error for each fault that this one lists."""
        return self._parts or (self,)

    @staticmethod
    def combine(errors: "Sequence[ConfigError]") -> "ConfigError":
        """One error that lists the problems of all of these. It has the class of the first."""
        problems = tuple(problem for error in errors for problem in error.problems)
        first = problems[0]
        if len(problems) == 1:
            return first
        combined = type(first)("\n".join(map(str, problems)), first.path)
        combined._parts = problems
        return combined


class DeployFailedError(MiniserveError, RuntimeError):
    """An application could not be imported or started, or its update was rolled back."""


class BackPressureError(MiniserveError):
    """The call was refused, because its queue is full or it would have waited too long.

    The refused call did not run. If it was a nested call, the deployment that made it ran in part.
    """

    status_code = 503
    """What an HTTP client gets, as in the deployment's `backpressure_config`."""
    retry_after_s = 1
    """How many seconds to wait before trying again. An HTTP client gets this as `Retry-After`."""


class gRPCStatusError(MiniserveError):
    """Ends a gRPC call with this code, which is a `grpc.StatusCode`."""

    def __init__(
        self, original_exception: BaseException, code: object = None, details: str | None = None
    ) -> None:
        super().__init__(original_exception)
        self.original_exception = original_exception
        self.grpc_code = code
        self.grpc_details = details


class DeploymentUnavailableError(MiniserveError):
    """The deployment cannot start, or has been removed.

    The refused call did not run. If it was a nested call, the deployment that made it ran in part.
    """


class ReplicaDiedError(MiniserveError):
    """The replica died or disconnected during the call, which may have run and is not retried."""


class RequestCancelledError(MiniserveError):
    """The response was read after its call had been cancelled."""


# Hidden from type checkers, which would otherwise accept any name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
