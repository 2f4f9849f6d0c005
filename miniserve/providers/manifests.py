"""The Kubernetes objects of an instance, as plain dictionaries.

`miniserve manifests` prints `secret` and `instance`. The head then creates a `worker_pod` for each
node that it needs. Nothing here does I/O or needs the `kubernetes` extra.
"""

import hashlib
import math
from typing import Any

from miniserve.config import ClusterConfig
from miniserve.providers.joining import resources_flag

Object = dict[str, Any]

HTTP_PORT = 8000
ADMIN_PORT = 8265
NODE_ID_LABEL = "miniserve/node-id"
NODE_TYPE_LABEL = "miniserve/node-type"

_STATE_FOLDER = "/var/lib/miniserve"
_CONFIG_FOLDER = "/etc/miniserve"
_CLUSTER_FILE = "cluster.yaml"
_RBAC_GROUP = "rbac.authorization.k8s.io"
_USER_ID = 1000
# A node that offers nothing to replicas still needs room for miniserve's own processes.
_MIN_MILLICORES = 100
_DEFAULT_MEMORY = "256Mi"


def labels(config: ClusterConfig, component: str | None = None) -> dict[str, str]:
    """The labels of an instance's objects. A pod's `component` is "head" or "worker"."""
    values = {"name": "miniserve", "instance": config.name, "component": component}
    return {f"app.kubernetes.io/{key}": value for key, value in values.items() if value}


def secret(config: ClusterConfig, token: str) -> Object:
    """The Secret that holds the token.

    It is immutable, so that applying manifests with a new token cannot lock running workers out.
    """
    return _object(config, "v1", "Secret", immutable=True, stringData={"token": token})


def instance(
    config: ClusterConfig, resources: dict[str, float], storage: str, storage_class: str | None
) -> list[Object]:
    """All of an instance's objects, except the Secret and the pods of workers."""
    cluster_file = config.model_dump_json(indent=2)
    return [
        _object(config, "v1", "ConfigMap", data={_CLUSTER_FILE: cluster_file}),
        *_head_permissions(config),
        _admin_service(config),
        _http_service(config),
        _head_stateful_set(config, cluster_file, resources, _volume_claim(storage, storage_class)),
    ]


def worker_pod(config: ClusterConfig, node_id: str, node_type: str, owner_uid: str) -> Object:
    """The pod of one worker. `owner_uid` is the uid of the instance's ConfigMap."""
    type_config = config.node_types[node_type]
    container = {
        "args": [
            "worker",
            f"--address={_head_name(config)}.{config.namespace}.svc:{ADMIN_PORT}",
            f"--node-id={node_id}",
            f"--node-type={node_type}",
        ]
    }
    role_spec = {
        # A worker that ends is a lost node, and the head decides whether it needs another.
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "nodeSelector": type_config.node_selector,
        "volumes": [{"name": "state", "emptyDir": {}}],
    }
    spec = _pod_spec(config, type_config.resources, role_spec, container)
    pod = _object(config, "v1", "Pod", worker_pod_name(config, node_id), spec=spec)
    node_labels = {NODE_ID_LABEL: node_id, NODE_TYPE_LABEL: node_type}
    pod["metadata"]["labels"] = labels(config, "worker") | node_labels
    # With the ConfigMap as their owner, workers outlive the head's pod, are deleted along with the
    # manifests, and can be evicted by `kubectl drain`.
    pod["metadata"]["ownerReferences"] = [
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "name": config.name,
            "uid": owner_uid,
            "controller": True,
        }
    ]
    return pod


def worker_pod_name(config: ClusterConfig, node_id: str) -> str:
    return f"{config.name}-{node_id}"


def _head_name(config: ClusterConfig) -> str:
    return f"{config.name}-head"


def _head_permissions(config: ClusterConfig) -> list[Object]:
    """The account, role and binding that let the head create and delete the pods of workers."""
    head = _head_name(config)
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "delete", "list"]},
        {
            "apiGroups": [""],
            "resources": ["configmaps"],
            "resourceNames": [config.name],
            "verbs": ["get"],
        },
    ]
    role = {"apiGroup": _RBAC_GROUP, "kind": "Role", "name": head}
    account = {"kind": "ServiceAccount", "name": head, "namespace": config.namespace}
    return [
        _object(config, "v1", "ServiceAccount", head),
        _object(config, f"{_RBAC_GROUP}/v1", "Role", head, rules=rules),
        _object(config, f"{_RBAC_GROUP}/v1", "RoleBinding", head, roleRef=role, subjects=[account]),
    ]


def _admin_service(config: ClusterConfig) -> Object:
    spec = {
        "selector": labels(config, "head"),
        "ports": [{"name": "admin", "port": ADMIN_PORT}],
        # A pod is ready when its proxy serves. Workers must reach a restarted head before that.
        "publishNotReadyAddresses": True,
    }
    return _object(config, "v1", "Service", _head_name(config), spec=spec)


def _http_service(config: ClusterConfig) -> Object:
    """The Service in front of the proxies of all nodes."""
    spec = {"selector": labels(config), "ports": [{"name": "http", "port": HTTP_PORT}]}
    return _object(config, "v1", "Service", spec=spec)


def _volume_claim(storage: str, storage_class: str | None) -> Object:
    spec: Object = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": storage}},
    }
    if storage_class is not None:
        spec["storageClassName"] = storage_class
    return {"metadata": {"name": "state"}, "spec": spec}


def _head_stateful_set(
    config: ClusterConfig, cluster_file: str, resources: dict[str, float], volume_claim: Object
) -> Object:
    # The head reads the cluster file only as it starts, so a change to it must change the pod.
    digest = hashlib.sha256(cluster_file.encode()).hexdigest()[:16]
    pod_metadata = {
        "labels": labels(config, "head"),
        "annotations": {"miniserve/cluster-file": digest},
    }
    spec = {
        "serviceName": _head_name(config),
        "replicas": 1,
        "selector": {"matchLabels": labels(config, "head")},
        "template": {"metadata": pod_metadata, "spec": _head_pod_spec(config, resources)},
        "volumeClaimTemplates": [volume_claim],
    }
    return _object(config, "apps/v1", "StatefulSet", _head_name(config), spec=spec)


def _head_pod_spec(config: ClusterConfig, resources: dict[str, float]) -> Object:
    role_spec = {
        "serviceAccountName": _head_name(config),
        "volumes": [{"name": "config", "configMap": {"name": config.name}}],
    }
    container = {
        "args": [
            "start",
            f"--cluster={_CONFIG_FOLDER}/{_CLUSTER_FILE}",
            f"--admin-port={ADMIN_PORT}",
        ],
        "ports": [{"name": "admin", "containerPort": ADMIN_PORT}],
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}],
        "livenessProbe": _probe("admin", period_s=10, failures=6),
    }
    return _pod_spec(config, resources, role_spec, container)


def _pod_spec(
    config: ClusterConfig, resources: dict[str, float], role_spec: Object, role_container: Object
) -> Object:
    """Merge a pod's spec from three layers: the role's part, the shared part, then the user's."""
    container = _merge(role_container, _shared_container(config, resources))
    container = _merge(container, config.container_spec)
    shared_spec = {
        "containers": [container],
        "terminationGracePeriodSeconds": 120,
        # Otherwise a Service named miniserve would set variables such as MINISERVE_PORT.
        "enableServiceLinks": False,
        # This makes the pause process pid 1, which reaps any process that a replica orphans.
        "shareProcessNamespace": True,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "fsGroup": _USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec: Object = _merge(role_spec | shared_spec, config.pod_spec)
    return spec


def _shared_container(config: ClusterConfig, resources: dict[str, float]) -> Object:
    """The part of the container that is the same for the head and for workers."""
    token = {"secretKeyRef": {"name": config.name, "key": "token"}}
    return {
        "name": "miniserve",
        "image": config.image,
        "imagePullPolicy": config.image_pull_policy,
        "command": ["miniserve"],
        "args": [
            "--host=0.0.0.0",
            f"--port={HTTP_PORT}",
            "--advertise-host=$(POD_IP)",
            resources_flag(resources),
        ],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "MINISERVE_TOKEN", "valueFrom": token},
            {"name": "MINISERVE_HOME", "value": f"{_STATE_FOLDER}/home"},
        ],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "resources": _container_resources(resources),
        "volumeMounts": [{"name": "state", "mountPath": _STATE_FOLDER}],
        "readinessProbe": _probe("http", period_s=2, failures=2),
        # The Service needs a moment to stop sending new connections to a deleted pod.
        "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }


def _container_resources(resources: dict[str, float]) -> Object:
    """Translate a node's resources into a container's requests and limits."""
    millicores = max(_MIN_MILLICORES, math.ceil(resources.get("CPU", 0) * 1000))
    requests = {"cpu": f"{millicores}m", "memory": _DEFAULT_MEMORY}
    if resources.get("memory"):
        requests["memory"] = str(math.ceil(resources["memory"]))
    limits = {}
    if resources.get("GPU"):
        limits["nvidia.com/gpu"] = str(math.ceil(resources["GPU"]))
    return {"requests": requests, "limits": limits}


def _probe(port: str, period_s: int, failures: int) -> Object:
    return {
        "httpGet": {"path": "/-/healthz", "port": port},
        "periodSeconds": period_s,
        "timeoutSeconds": period_s,
        "failureThreshold": failures,
    }


def _object(
    config: ClusterConfig, api_version: str, kind: str, name: str = "", **body: Any
) -> Object:
    """An object with the instance's namespace and labels, and by default the instance's name."""
    metadata = {
        "name": name or config.name,
        "namespace": config.namespace,
        "labels": labels(config),
    }
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _merge(base: Any, overlay: Any) -> Any:
    """Merge mappings by key and concatenate lists. Any other value of `overlay` replaces `base`."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        return base | {key: _merge(base.get(key), value) for key, value in overlay.items()}
    if isinstance(base, list) and isinstance(overlay, list):
        return base + overlay
    return overlay
