"""Route prefixes."""

from typing import NamedTuple

from miniserve.routing.queue import DeploymentQueue


class Mount(NamedTuple):
    below: bytes
    """The prefix with a slash at its end, so that /api does not take /apiary."""
    prefix: str
    queue: DeploymentQueue
