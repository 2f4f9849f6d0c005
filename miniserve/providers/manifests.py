"""The Kubernetes objects of an instance, as plain values."""

import hashlib
import math
from typing import Any

from miniserve.config import ClusterConfig
from miniserve.providers.joining import resources_flag

Object = dict[str, Any]

HTTP_PORT, ADMIN_PORT = 8000, 8265
NODE_ID, NODE_TYPE = "miniserve/node-id", "miniserve/node-type"
_STATE, _CONFIG = "/var/lib/miniserve", "/etc/miniserve"
_RBAC = "rbac.authorization.k8s.io"


def labels(config: ClusterConfig, component: str | None = None) -> dict[str, str]:
    values = {"name": "miniserve", "instance": config.name, "component": component}
    return {f"app.kubernetes.io/{key}": value for key, value in values.items() if value}


def secret(config: ClusterConfig, token: str) -> Object:
    # Immutable, so that applying a fresh print cannot lock the running workers out.
    return _object(config, "v1", "Secret", immutable=True, stringData={"token": token})


def instance(
    config: ClusterConfig, resources: dict[str, float], storage: str, storage_class: str | None
) -> list[Object]:
    """All but the Secret and the workers, which the head asks for."""
    name, head = config.name, f"{config.name}-head"
    text = config.model_dump_json(indent=2)
    pod = _head_spec(config, resources)
    claim: Object = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": storage}},
    }
    if storage_class is not None:
        claim["storageClassName"] = storage_class
    # The head reads its file once, so a change to that must change the pod.
    digest = {"miniserve/cluster-file": hashlib.sha256(text.encode()).hexdigest()[:16]}
    stateful_set = {
        "serviceName": head,
        "replicas": 1,
        "selector": {"matchLabels": labels(config, "head")},
        "template": {
            "metadata": {"labels": labels(config, "head"), "annotations": digest},
            "spec": pod,
        },
        "volumeClaimTemplates": [{"metadata": {"name": "state"}, "spec": claim}],
    }
    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["create", "delete", "list"]},
        {"apiGroups": [""], "resources": ["configmaps"], "resourceNames": [name], "verbs": ["get"]},
    ]
    binding = {
        "roleRef": {"apiGroup": _RBAC, "kind": "Role", "name": head},
        "subjects": [{"kind": "ServiceAccount", "name": head, "namespace": config.namespace}],
    }
    admin = {
        "selector": labels(config, "head"),
        "ports": [{"name": "admin", "port": ADMIN_PORT}],
        # Ready means that its proxy serves. Workers must reach a restarted head before that.
        "publishNotReadyAddresses": True,
    }
    proxies = {"selector": labels(config), "ports": [{"name": "http", "port": HTTP_PORT}]}
    return [
        _object(config, "v1", "ConfigMap", data={"cluster.yaml": text}),
        _object(config, "v1", "ServiceAccount", head),
        _object(config, f"{_RBAC}/v1", "Role", head, rules=rules),
        _object(config, f"{_RBAC}/v1", "RoleBinding", head, **binding),
        _object(config, "v1", "Service", head, spec=admin),
        _object(config, "v1", "Service", spec=proxies),
        _object(config, "apps/v1", "StatefulSet", head, spec=stateful_set),
    ]


def worker_pod(config: ClusterConfig, node_id: str, node_type: str, owner_uid: str) -> Object:
    kind = config.node_types[node_type]
    args = ["worker", f"--address={config.name}-head.{config.namespace}.svc:{ADMIN_PORT}"]
    args += [f"--node-id={node_id}", f"--node-type={node_type}"]
    spec = {
        # A worker that ends is a lost node, and the head decides whether it needs another.
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "nodeSelector": kind.node_selector,
        "volumes": [{"name": "state", "emptyDir": {}}],
    }
    spec = _pod_spec(config, kind.resources, spec, {"args": args})
    pod = _object(config, "v1", "Pod", f"{config.name}-{node_id}", spec=spec)
    pod["metadata"]["labels"] = labels(config, "worker") | {NODE_ID: node_id, NODE_TYPE: node_type}
    # Workers outlive the head's pod, go with the manifests, and yield to `kubectl drain`.
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": config.name, "uid": owner_uid}
    pod["metadata"]["ownerReferences"] = [owner | {"controller": True}]
    return pod


def _head_spec(config: ClusterConfig, resources: dict[str, float]) -> Object:
    spec = {
        "serviceAccountName": f"{config.name}-head",
        "volumes": [{"name": "config", "configMap": {"name": config.name}}],
    }
    container = {
        "args": ["start", f"--cluster={_CONFIG}/cluster.yaml", f"--admin-port={ADMIN_PORT}"],
        "ports": [{"name": "admin", "containerPort": ADMIN_PORT}],
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG, "readOnly": True}],
        "livenessProbe": _probe("admin", period_s=10, failures=6),
    }
    return _pod_spec(config, resources, spec, container)


def _pod_spec(
    config: ClusterConfig, resources: dict[str, float], spec: Object, container: Object
) -> Object:
    """What the head and the workers share, on top of a role's own part, and under the user's."""
    requests = {"cpu": f"{max(100, math.ceil(resources.get('CPU', 0) * 1000))}m"}
    requests["memory"] = str(math.ceil(resources.get("memory", 0)) or "256Mi")
    gpus = math.ceil(resources.get("GPU", 0))
    token = {"secretKeyRef": {"name": config.name, "key": "token"}}
    listen = ["--host=0.0.0.0", f"--port={HTTP_PORT}", "--advertise-host=$(POD_IP)"]
    shared_container = {
        "name": "miniserve",
        "image": config.image,
        "imagePullPolicy": config.image_pull_policy,
        "command": ["miniserve"],
        "args": [*listen, resources_flag(resources)],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "MINISERVE_TOKEN", "valueFrom": token},
            {"name": "MINISERVE_HOME", "value": f"{_STATE}/home"},
        ],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "resources": {
            "requests": requests,
            "limits": {"nvidia.com/gpu": str(gpus)} if gpus else {},
        },
        "volumeMounts": [{"name": "state", "mountPath": _STATE}],
        "readinessProbe": _probe("http", period_s=2, failures=2),
        # The Service needs a moment to stop sending new connections to a deleted pod.
        "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
    shared = {
        "containers": [_merge(_merge(container, shared_container), config.container_spec)],
        "terminationGracePeriodSeconds": 120,
        # Or a Service named miniserve would set MINISERVE_PORT and its like.
        "enableServiceLinks": False,
        # The pause process is then pid 1, and reaps whatever a replica orphans.
        "shareProcessNamespace": True,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": 1000,
            "runAsGroup": 1000,
            "fsGroup": 1000,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    merged: Object = _merge(spec | shared, config.pod_spec)
    return merged


def _probe(port: str, period_s: int, failures: int) -> Object:
    return {
        "httpGet": {"path": "/-/healthz", "port": port},
        "periodSeconds": period_s,
        "timeoutSeconds": period_s,
        "failureThreshold": failures,
    }


def _object(config: ClusterConfig, api: str, kind: str, name: str = "", **body: Any) -> Object:
    metadata = {"name": name or config.name, "namespace": config.namespace}
    return {
        "apiVersion": api,
        "kind": kind,
        "metadata": metadata | {"labels": labels(config)},
    } | body


def _merge(base: Any, more: Any) -> Any:
    """Mappings merge by key, lists join, and anything else is replaced."""
    if isinstance(base, dict) and isinstance(more, dict):
        return base | {key: _merge(base.get(key), value) for key, value in more.items()}
    return base + more if isinstance(base, list) and isinstance(more, list) else more
