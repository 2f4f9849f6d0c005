"""Nodes as Kubernetes pods. Machines for those pods are Kubernetes' own job."""

import logging
from typing import cast

import lightkube
from lightkube.resources.core_v1 import ConfigMap, Pod

from miniserve.config import ClusterConfig
from miniserve.exceptions import ConfigError
from miniserve.providers.manifests import NODE_ID, NODE_TYPE, labels, worker_pod

log = logging.getLogger("miniserve")


class KubernetesProvider:
    """It only lists, and never watches: a worker's own link says sooner that it came or went."""

    def __init__(self, config: ClusterConfig) -> None:
        self._config = config
        try:
            self._client = lightkube.AsyncClient(namespace=config.namespace)
        except lightkube.ConfigError as error:
            raise ConfigError(
                f"provider: kubernetes found no cluster ({error}). "
                "Run the head in the pod that `miniserve manifests` prints."
            ) from None

    async def launch(self, node_id: str, node_type: str) -> None:
        owner = await self._client.get(ConfigMap, self._config.name)
        assert owner.metadata and owner.metadata.uid
        pod = worker_pod(self._config, node_id, node_type, owner.metadata.uid)
        await self._client.create(cast(Pod, Pod.from_dict(pod)))

    async def terminate(self, node_id: str) -> None:
        try:
            await self._client.delete(Pod, f"{self._config.name}-{node_id}")
        except lightkube.ApiError as error:
            if error.status.code != 404:
                raise

    async def list(self) -> dict[str, str]:
        nodes = {}
        async for found in self._client.list(Pod, labels={**labels(self._config, "worker")}):
            pod = found.to_dict()
            metadata, status = pod["metadata"], pod.get("status", {})
            if "deletionTimestamp" in metadata or NODE_ID not in metadata["labels"]:
                continue
            node_id = metadata["labels"][NODE_ID]
            if status.get("phase") in ("Failed", "Succeeded"):
                # Its log goes with it, so keep the last words.
                states = [entry["state"] for entry in status.get("containerStatuses", [])]
                log.warning("the pod of node %s ended: %r", node_id, status.get("message", states))
                await self.terminate(node_id)
            else:
                nodes[node_id] = metadata["labels"][NODE_TYPE]
        return nodes
