"""Providers add nodes to a cluster and remove them, as the controller's node scaler decides.

A new provider is a class with the methods of `Provider`, and a branch in `create_provider`. The
modules of this package import nothing from this file.
"""

from typing import Protocol

from miniserve.config import ClusterConfig
from miniserve.exceptions import ConfigError
from miniserve.providers.joining import Join
from miniserve.providers.listing import ListedNode


class Provider(Protocol):
    """A source of nodes. The controller may restart at any time, so none is tracked in memory."""

    async def launch(self, node_id: str, node_type: str) -> None:
        """Request a node, or raise with the reason. The node joins the cluster later, by itself."""

    async def terminate(self, node_id: str) -> None:
        """Remove a node, if it still exists."""

    async def list(self) -> dict[str, ListedNode]:
        """Each running or starting node, by its id."""


def create_provider(config: ClusterConfig, join: Join) -> Provider:
    """Make the provider that the config names. Only that provider's module is imported."""
    if config.provider == "local":
        from miniserve.providers.local import LocalProvider

        return LocalProvider(config, join)
    try:
        from miniserve.providers.kubernetes import KubernetesProvider
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"provider: kubernetes needs {error.name}, which is not installed. "
            'Install the `kubernetes` extra in a clone of miniserve: pip install ".[kubernetes]"'
        ) from None
    return KubernetesProvider(config, join)
