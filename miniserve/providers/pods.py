"""The part of a pod's spec that the head and the workers share. See `manifests.py`."""

import math
from typing import Any

from miniserve.config import ClusterConfig
from miniserve.providers.joining import resources_flag

Object = dict[str, Any]

HTTP_PORT = 8000
STATE_FOLDER = "/var/lib/miniserve"

_USER_ID = 1000
# A node that offers nothing to replicas still needs room for miniserve's own processes.
_MIN_MILLICORES = 100
_DEFAULT_MEMORY = "256Mi"
_GRACE_PERIOD_S = 120
_PRE_STOP_S = 3
"""The Service needs a moment to stop sending new connections to a deleted pod."""
_SHARED_MEMORY_FOLDER = "/dev/shm"


def labels(config: ClusterConfig, component: str | None = None) -> dict[str, str]:
    """The labels of an instance's objects. A pod's `component` is "head" or "worker"."""
    values = {"name": "miniserve", "instance": config.name, "component": component}
    return {f"app.kubernetes.io/{key}": value for key, value in values.items() if value}


def pod_spec(
    config: ClusterConfig, resources: dict[str, float], role_spec: Object, role_container: Object
) -> Object:
    """Merge a pod's spec from three layers: the role's part, the shared part, then the user's."""
    container = merge(role_container, _shared_container(config, resources))
    spec: Object = merge(role_spec, _shared_spec())
    own_mounts: Any = config.container_spec.get("volumeMounts", [])
    if _SHARED_MEMORY_FOLDER not in [mount.get("mountPath") for mount in own_mounts]:
        # A container's own is only 64 MB, which PyTorch's data loaders and NCCL outgrow.
        spec["volumes"].append({"name": "miniserve-shm", "emptyDir": {"medium": "Memory"}})
        mount = {"name": "miniserve-shm", "mountPath": _SHARED_MEMORY_FOLDER}
        container["volumeMounts"].append(mount)
    spec["containers"] = [merge(container, config.container_spec)]
    merged: Object = merge(spec, config.pod_spec)
    return merged


def container_resources(resources: dict[str, float], gpu_resource: str = "") -> Object:
    """Translate a node's resources into a container's requests and limits."""
    millicores = max(_MIN_MILLICORES, math.ceil(resources.get("CPU", 0) * 1000))
    requests = {"cpu": f"{millicores}m", "memory": _DEFAULT_MEMORY}
    if resources.get("memory"):
        requests["memory"] = str(math.ceil(resources["memory"]))
    limits = {}
    if resources.get("GPU"):
        limits[gpu_resource] = str(math.ceil(resources["GPU"]))
    return {"requests": requests, "limits": limits}


def token_variable(config: ClusterConfig) -> Object:
    source = {"secretKeyRef": {"name": config.secret_name or config.name, "key": "token"}}
    return {"name": "MINISERVE_TOKEN", "valueFrom": source}


def probe(path: str, port: str, period_s: int, failures: int) -> Object:
    return {
        "httpGet": {"path": path, "port": port},
        "periodSeconds": period_s,
        "timeoutSeconds": period_s,
        "failureThreshold": failures,
    }


def merge(base: Any, overlay: Any) -> Any:
    """Merge mappings by key and concatenate lists. Any other value of `overlay` replaces `base`."""
    if isinstance(base, dict) and isinstance(overlay, dict):
        return base | {key: merge(base.get(key), value) for key, value in overlay.items()}
    if isinstance(base, list) and isinstance(overlay, list):
        return base + overlay
    return overlay


def _shared_spec() -> Object:
    return {
        "terminationGracePeriodSeconds": _GRACE_PERIOD_S,
        # Otherwise a Service named miniserve would set variables such as MINISERVE_PORT.
        "enableServiceLinks": False,
        # This makes the pause process pid 1, which reaps whatever `kubectl exec` leaves behind.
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


def _shared_container(config: ClusterConfig, resources: dict[str, float]) -> Object:
    grace_period_s: Any = config.pod_spec.get("terminationGracePeriodSeconds", _GRACE_PERIOD_S)
    return {
        "name": "miniserve",
        "image": config.image,
        "imagePullPolicy": config.image_pull_policy,
        "command": ["miniserve"],
        "args": [
            "--host=::",  # IPv4 as well.
            f"--port={HTTP_PORT}",
            "--advertise-host=$(POD_IP)",
            resources_flag(resources),
            f"--drain-timeout={max(1, grace_period_s - _PRE_STOP_S)}",
        ],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": "MINISERVE_HOME", "value": f"{STATE_FOLDER}/home"},
        ],
        "ports": [{"name": "http", "containerPort": HTTP_PORT}],
        "volumeMounts": [{"name": "state", "mountPath": STATE_FOLDER}],
        "lifecycle": {"preStop": {"sleep": {"seconds": _PRE_STOP_S}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
    }
