"""The errors that miniserve raises."""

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
]


class MiniserveError(Exception):
    """The base of every error here."""

    @property
    def message(self) -> str:
        return str(self)


RayServeException = MiniserveError


class ConfigError(MiniserveError, ValueError):
    """An option, a file or a target is wrong. Nothing was changed.

    `path` holds the keys and indexes that lead to the fault, for finding its line in a file.
    """

    def __init__(self, message: str, path: Sequence[str | int] = ()) -> None:
        super().__init__(message)
        self.path = tuple(path)


class DeployFailedError(MiniserveError, RuntimeError):
    """An application could not be imported or started, or its update was rolled back."""


class BackPressureError(MiniserveError):
    """The caller's queue for the deployment is full.

    The refused call did not run, but a deployment that passed this error on did.
    """


class DeploymentUnavailableError(MiniserveError):
    """The deployment cannot start, or no longer exists.

    The refused call did not run, but a deployment that passed this error on did.
    """


class ReplicaDiedError(MiniserveError):
    """The replica went away while it held the call, which may have run in part."""


class RequestCancelledError(MiniserveError):
    """The response was read after its call had been cancelled."""


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        raise missing_name_error(__name__, name)
