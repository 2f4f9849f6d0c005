"""Nodes as Kubernetes pods. Finding machines for those pods is left to Kubernetes."""

import logging
from http import HTTPStatus
from typing import Any, cast

import lightkube
from lightkube.resources.core_v1 import ConfigMap, Pod

from miniserve.config import ClusterConfig
from miniserve.exceptions import ConfigError
from miniserve.providers import manifests

log = logging.getLogger("miniserve")


class KubernetesProvider:
    """Creates, lists and deletes the pods of workers.

    There is no watch on the pods, because a worker's own link shows sooner that it came or went.
    """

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
        pod = manifests.worker_pod(self._config, node_id, node_type, owner.metadata.uid)
        await self._client.create(cast(Pod, Pod.from_dict(pod)))

    async def terminate(self, node_id: str) -> None:
        try:
            await self._client.delete(Pod, manifests.worker_pod_name(self._config, node_id))
        except lightkube.ApiError as error:
            if error.status.code != HTTPStatus.NOT_FOUND:
                raise

    async def list(self) -> dict[str, str]:
        """List the live workers, and delete the pods of those that have ended."""
        node_types = {}
        selector: dict[str, Any] = manifests.labels(self._config, "worker")
        async for listed in self._client.list(Pod, labels=selector):
            pod = listed.to_dict()
            labels = pod["metadata"]["labels"]
            if "deletionTimestamp" in pod["metadata"] or manifests.NODE_ID_LABEL not in labels:
                continue
            node_id = labels[manifests.NODE_ID_LABEL]
            status = pod.get("status", {})
            if status.get("phase") in ("Failed", "Succeeded"):
                _log_ending(node_id, status)
                await self.terminate(node_id)
            else:
                node_types[node_id] = labels[manifests.NODE_TYPE_LABEL]
        return node_types


def _log_ending(node_id: str, status: dict[str, Any]) -> None:
    """Record why a pod ended, since deleting the pod also deletes its log."""
    states = [container["state"] for container in status.get("containerStatuses", [])]
    log.warning("the pod of node %s ended: %r", node_id, status.get("message", states))
