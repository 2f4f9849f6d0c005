"""Where nodes come from."""

from typing import Protocol

from miniserve.config import ClusterConfig
from miniserve.exceptions import ConfigError
from miniserve.providers.joining import Join


class Provider(Protocol):
    """A provider keeps nothing that matters in memory: the controller may restart at any time."""

    async def launch(self, node_id: str, node_type: str) -> None:
        """Ask for a node, or raise with the reason. It joins by itself, later."""

    async def terminate(self, node_id: str) -> None:
        """Remove a node, if it is still there."""

    async def list(self) -> dict[str, str]:
        """The types of the nodes that run or are on their way, by id."""


def create_provider(config: ClusterConfig, join: Join) -> Provider:
    if config.provider == "local":
        from miniserve.providers.local import LocalProvider

        return LocalProvider(config, join)
    try:
        from miniserve.providers.kubernetes import KubernetesProvider
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"provider: kubernetes needs {error.name}, which is not installed. "
            "Install miniserve with its `kubernetes` extra."
        ) from None
    return KubernetesProvider(config)
