"""The Kubernetes objects of an instance, as plain dictionaries.

`miniserve manifests` prints a Secret and `instance`. The head then creates a `worker_pod` for each
node that it needs. Nothing here does I/O or needs the `kubernetes` extra.
"""

from typing import Any, NamedTuple

from miniserve import __version__
from miniserve.config import ClusterConfig
from miniserve.providers import pods
from miniserve.providers.pods import HTTP_PORT, Object, labels
from miniserve.spec import digest

ADMIN_PORT = 8265
NODE_ID_LABEL = "miniserve/node-id"
NODE_TYPE_LABEL = "miniserve/node-type"
PUBLISH_TOKEN_VARIABLE = "MINISERVE_PUBLISH_TOKEN"
"""Set for a head that makes its own token, and must put it into the Secret."""

_TEMPLATE_LABEL = "miniserve/pod-template"
_CONFIG_FOLDER = "/etc/miniserve"
_CLUSTER_FILE = "cluster.yaml"
_SERVE_FILE = "serve.yaml"
_RBAC_GROUP = "rbac.authorization.k8s.io"


class Head(NamedTuple):
    """What the flags of `miniserve manifests` say about the head."""

    resources: dict[str, float]
    storage: str
    storage_class: str | None
    config_file: str | None = None
    """The text of the config file that it serves."""
    grpc_port: int | None = None
    makes_token: bool = False


def secret(config: ClusterConfig, token: str) -> Object:
    """The Secret that holds the token.

    It is immutable, so that applying manifests with a new token cannot lock running workers out.
    """
    return _object(config, "v1", "Secret", immutable=True, stringData={"token": token})


def empty_secret(config: ClusterConfig) -> Object:
    """The Secret for a head that `makes_token`. Applying it again leaves the token in place."""
    return _object(config, "v1", "Secret", type="Opaque")


def instance(config: ClusterConfig, head: Head) -> list[Object]:
    """All of an instance's objects, except the Secret and the pods of workers."""
    files = {_CLUSTER_FILE: config.model_dump_json(indent=2)}
    if head.config_file is not None:
        files[_SERVE_FILE] = head.config_file
    return [
        _object(config, "v1", "ConfigMap", data=files),
        *_head_permissions(config, head),
        _admin_service(config),
        _http_service(config, head.grpc_port),
        _disruption_budget(config),
        _head_stateful_set(config, head),
    ]


def worker_pod(config: ClusterConfig, node_id: str, node_type: str, owner_uid: str) -> Object:
    """The pod of one worker. `owner_uid` is the uid of the instance's ConfigMap."""
    spec = _worker_pod_spec(config, node_id, node_type)
    pod = _object(config, "v1", "Pod", worker_pod_name(config, node_id), spec=spec)
    pod["metadata"]["labels"] = labels(config, "worker") | {
        NODE_ID_LABEL: node_id,
        NODE_TYPE_LABEL: node_type,
        _TEMPLATE_LABEL: _template_hash(config, node_type),
    }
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


def is_outdated(config: ClusterConfig, pod_labels: dict[str, str]) -> bool:
    """True if a worker's pod was made by another release, or from another cluster file."""
    node_type = pod_labels[NODE_TYPE_LABEL]
    if node_type not in config.node_types:
        return True
    return pod_labels.get(_TEMPLATE_LABEL) != _template_hash(config, node_type)


def _template_hash(config: ClusterConfig, node_type: str) -> str:
    return digest(__version__, _worker_pod_spec(config, "", node_type))


def _worker_pod_spec(config: ClusterConfig, node_id: str, node_type: str) -> Object:
    type_config = config.node_types[node_type]
    resources = pods.container_resources(type_config.resources, type_config.gpu_resource)
    if any(name.startswith("nvidia.com/") for name in type_config.limits):
        resources["limits"].pop(type_config.gpu_resource, None)  # The limits name the devices.
    resources["limits"] |= type_config.limits
    if "memory" in type_config.limits and not type_config.resources.get("memory"):
        del resources["requests"]["memory"]  # Kubernetes then requests the limit.
    container = {
        "args": [
            "worker",
            f"--address={_head_name(config)}.{config.namespace}.svc:{ADMIN_PORT}",
            f"--node-id={node_id}",
            f"--node-type={node_type}",
        ],
        "env": [pods.token_variable(config)],
        "resources": resources,
        "readinessProbe": _readiness_probe("/-/readyz?once"),
    }
    role_spec: Object = {
        # A worker that ends is a lost node, and the head decides whether it needs another.
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "nodeSelector": type_config.node_selector,
        "volumes": [{"name": "state", "emptyDir": {}}],
    }
    if type_config.tolerations:
        role_spec["tolerations"] = type_config.tolerations
    spec = pods.pod_spec(config, type_config.resources, role_spec, container)
    if type_config.runtime_class_name:
        spec["runtimeClassName"] = type_config.runtime_class_name
    return spec


def _readiness_probe(path: str) -> Object:
    return pods.probe(path, "http", period_s=2, failures=2)


def _head_name(config: ClusterConfig) -> str:
    return f"{config.name}-head"


def _head_permissions(config: ClusterConfig, head: Head) -> list[Object]:
    """The account, role and binding that let the head create and delete the pods of workers."""

    def allow(resource: str, *verbs: str, **limits: Any) -> Object:
        return {"apiGroups": [""], "resources": [resource], **limits, "verbs": list(verbs)}

    rules = [
        allow("pods", "create", "delete", "list"),
        allow("events", "list"),
        allow("configmaps", "get", resourceNames=[config.name]),
    ]
    if head.makes_token:
        rules.append(allow("secrets", "patch", resourceNames=[config.name]))
    name = _head_name(config)
    role = {"apiGroup": _RBAC_GROUP, "kind": "Role", "name": name}
    account = {"kind": "ServiceAccount", "name": name, "namespace": config.namespace}
    return [
        _object(config, "v1", "ServiceAccount", name),
        _object(config, f"{_RBAC_GROUP}/v1", "Role", name, rules=rules),
        _object(config, f"{_RBAC_GROUP}/v1", "RoleBinding", name, roleRef=role, subjects=[account]),
    ]


def _admin_service(config: ClusterConfig) -> Object:
    spec = {
        "selector": labels(config, "head"),
        "ports": [{"name": "admin", "port": ADMIN_PORT}],
        "ipFamilyPolicy": "PreferDualStack",
        # A pod is ready when its proxy serves. Workers must reach a restarted head before that.
        "publishNotReadyAddresses": True,
    }
    return _object(config, "v1", "Service", _head_name(config), spec=spec)


def _http_service(config: ClusterConfig, grpc_port: int | None) -> Object:
    """The Service in front of the proxies of all nodes."""
    ports = [{"name": "http", "port": HTTP_PORT}]
    if grpc_port is not None:
        ports.append({"name": "grpc", "port": grpc_port})
    spec = {
        "selector": labels(config),
        "ports": ports,
        "ipFamilyPolicy": "PreferDualStack",
    }
    return _object(config, "v1", "Service", spec=spec)


def _disruption_budget(config: ClusterConfig) -> Object:
    """Kubernetes accepts only a fixed `minAvailable` for pods that it does not scale itself.

    The budget covers the head too. So by default one pod may always go, and no drain is blocked.
    """
    min_available = config.min_available_pods
    if min_available is None:
        min_available = sum(node_type.min_nodes for node_type in config.node_types.values())
    spec = {
        "selector": {"matchLabels": labels(config)},
        "minAvailable": min_available,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _object(config, "policy/v1", "PodDisruptionBudget", spec=spec)


def _volume_claim(head: Head) -> Object:
    spec: Object = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": head.storage}},
    }
    if head.storage_class is not None:
        spec["storageClassName"] = head.storage_class
    return {"metadata": {"name": "state"}, "spec": spec}


def _head_stateful_set(config: ClusterConfig, head: Head) -> Object:
    pod_metadata = {
        "labels": labels(config, "head"),
        # The head reads the cluster file only as it starts, so a change to it must change the pod.
        "annotations": {"miniserve/cluster-file": digest(config.model_dump(mode="json"))},
    }
    spec = {
        "serviceName": _head_name(config),
        "replicas": 1,
        "selector": {"matchLabels": labels(config, "head")},
        "template": {"metadata": pod_metadata, "spec": _head_pod_spec(config, head)},
        "volumeClaimTemplates": [_volume_claim(head)],
    }
    if head.config_file is not None:
        # Otherwise a head that is not ready, because its image is broken, is never updated.
        spec["podManagementPolicy"] = "Parallel"
    return _object(config, "apps/v1", "StatefulSet", _head_name(config), spec=spec)


def _head_pod_spec(config: ClusterConfig, head: Head) -> Object:
    role_spec = {
        "serviceAccountName": _head_name(config),
        "volumes": [{"name": "config", "configMap": {"name": config.name}}],
    }
    args = ["start", f"--cluster={_CONFIG_FOLDER}/{_CLUSTER_FILE}", f"--admin-port={ADMIN_PORT}"]
    readiness_path = "/-/healthz"  # A head that is deployed to by hand must be ready beforehand.
    if head.config_file is not None:
        args.append(f"--config={_CONFIG_FOLDER}/{_SERVE_FILE}")
        readiness_path = "/-/readyz?once"
    token = pods.token_variable(config)
    env = [token, {"name": "MINISERVE_ADMIN_HOSTS", "value": ",".join(_service_names(config))}]
    if head.makes_token:
        # A head that has lost its volume must go on with the token that the workers have.
        token["valueFrom"]["secretKeyRef"]["optional"] = True
        env.append({"name": PUBLISH_TOKEN_VARIABLE, "value": "1"})
    container = {
        "args": args,
        "env": env,
        "ports": [{"name": "admin", "containerPort": ADMIN_PORT}],
        "resources": pods.container_resources(head.resources),
        "volumeMounts": [{"name": "config", "mountPath": _CONFIG_FOLDER, "readOnly": True}],
        "readinessProbe": _readiness_probe(readiness_path),
        "livenessProbe": pods.probe("/-/healthz", "admin", period_s=10, failures=6),
    }
    return pods.pod_spec(config, head.resources, role_spec, container)


def _service_names(config: ClusterConfig) -> list[str]:
    """The names by which other pods, such as Prometheus's, reach the admin port."""
    parts = [_head_name(config), config.namespace, "svc", "cluster.local"]
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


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
