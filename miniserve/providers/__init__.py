"""Where nodes come from."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from miniserve.config import ClusterConfig
from miniserve.exceptions import ConfigError


@dataclass(frozen=True)
class Join:
    """What a new worker needs to find the head."""

    address: str
    token: str = field(repr=False)
    folder: Path
    """Private to the instance. The head holds a lock on `alive` in it for as long as it runs."""
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None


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


def resources_flag(resources: dict[str, float]) -> str:
    """A node offers what its type says, and not the CPUs and GPUs that it finds on its machine."""
    return "--resources=" + json.dumps({"CPU": 0, "GPU": 0} | resources)
