"""Nodes as Kubernetes pods. Finding machines for those pods is left to Kubernetes."""

import contextlib
import logging
import os
from http import HTTPStatus
from typing import Any, cast

import lightkube
from lightkube.resources.core_v1 import ConfigMap, Event, Pod, Secret
from lightkube.types import PatchType

from miniserve.config import ClusterConfig
from miniserve.exceptions import ConfigError
from miniserve.providers import manifests, pods
from miniserve.providers.joining import Join
from miniserve.providers.listing import ListedNode

# A container passes through these while all is well.
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing")

log = logging.getLogger("miniserve")


class KubernetesProvider:
    """Creates, lists and deletes the pods of workers.

    There is no watch on the pods, because a worker's own link shows sooner that it came or went.
    """

    def __init__(self, config: ClusterConfig, join: Join) -> None:
        self._config = config
        self._token_to_publish = None
        if os.environ.get(manifests.PUBLISH_TOKEN_VARIABLE):
            self._token_to_publish = join.token
        try:
            self._client = lightkube.AsyncClient(namespace=config.namespace)
        except lightkube.ConfigError as error:
            raise ConfigError(
                f"provider: kubernetes found no cluster ({error}). "
                "Run the head in the pod that `miniserve manifests` prints."
            ) from None

    async def launch(self, node_id: str, node_type: str) -> None:
        await self._publish_token()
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

    async def list(self) -> dict[str, ListedNode]:
        """List the live workers, and delete the pods of those that have ended."""
        nodes = {}
        selector: dict[str, Any] = pods.labels(self._config, "worker")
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
                continue
            obstacle = ""
            if status.get("phase") == "Pending":
                obstacle = _obstacle_in(status) or await self._latest_warning(pod["metadata"])
            is_outdated = manifests.is_outdated(self._config, labels)
            nodes[node_id] = ListedNode(labels[manifests.NODE_TYPE_LABEL], obstacle, is_outdated)
        return nodes

    async def _publish_token(self) -> None:
        """Fill in the Secret that the manifests have left empty, from which workers read."""
        if self._token_to_publish is not None:
            patch = {"stringData": {"token": self._token_to_publish}}
            await self._client.patch(Secret, self._config.name, patch, patch_type=PatchType.MERGE)

    async def _latest_warning(self, metadata: dict[str, Any]) -> str:
        """A volume that cannot be mounted, or a sandbox that fails, shows only in the events."""
        fields: dict[str, Any] = {"involvedObject.uid": metadata["uid"], "type": "Warning"}
        warning = ""
        with contextlib.suppress(lightkube.ApiError):  # An earlier release's Role forbids this.
            async for event in self._client.list(Event, fields=fields):
                if event.reason != "FailedScheduling":  # It has been scheduled since.
                    warning = f"{event.reason}: {event.message}"
        return warning


def _obstacle_in(status: dict[str, Any]) -> str:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            return _describe(condition)
    containers = status.get("initContainerStatuses", []) + status.get("containerStatuses", [])
    for container in containers:
        waiting = container.get("state", {}).get("waiting")
        if waiting and waiting.get("reason") not in _ORDINARY_WAITS:
            return _describe(waiting)
    return ""


def _describe(state: dict[str, Any]) -> str:
    return ": ".join(filter(None, [state.get("reason"), state.get("message")]))


def _log_ending(node_id: str, status: dict[str, Any]) -> None:
    """Record why a pod ended, since deleting the pod also deletes its log."""
    states = [container["state"] for container in status.get("containerStatuses", [])]
    log.warning("the pod of node %s ended: %r", node_id, status.get("message", states))
