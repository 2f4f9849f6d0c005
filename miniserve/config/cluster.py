"""The options of a --cluster file, which says what nodes the controller may launch, and how."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from miniserve.config.base import Options
from miniserve.config.errors import option_error
from miniserve.config.fields import Amount, Float, Int, Json, option

# These names go into Kubernetes names and labels: lower-case letters, digits and inner hyphens. The
# first two have at most 32 and 24 characters, and a namespace has Kubernetes' own limit of 63.
_NODE_TYPE_PATTERN = r"^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$"
_CLUSTER_NAME_PATTERN = r"^[a-z]([a-z0-9-]{0,22}[a-z0-9])?$"
_NAMESPACE_PATTERN = r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$"

_NodeTypeName = Annotated[str, Field(pattern=_NODE_TYPE_PATTERN)]
_SECRET_PATTERN = r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$"
_QUANTITY_PATTERN = r"[0-9]+(\.[0-9]+)?([KMGTPE]i|[mkMGTPE]|e[0-9]+)?"


def _as_quantity(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not re.fullmatch(_QUANTITY_PATTERN, str(value)):
        raise ValueError("should be a Kubernetes quantity, such as 2, 500m or 8Gi")
    return str(value)


_Quantity = Annotated[str, BeforeValidator(_as_quantity)]


class NodeTypeConfig(Options):
    """One entry under `node_types` in a --cluster file."""

    resources: dict[str, Amount] = option(..., "The resources of one node, such as `{CPU: 4}`.")
    max_nodes: Int = option(..., "The maximum number of nodes of this type.", ge=0)
    min_nodes: Int = option(0, "The minimum number of nodes of this type.", ge=0)
    node_selector: dict[str, str] = option({}, "Kubernetes: labels of the machines to run on.")
    tolerations: list[dict[str, Json]] = option([], "Kubernetes: the pod's tolerations of taints.")
    runtime_class_name: str | None = option(None, "Kubernetes: the RuntimeClass, such as nvidia.")
    limits: dict[str, _Quantity] = option({}, "Kubernetes: limits, such as `{memory: 8Gi}`.")
    gpu_resource: str = option(
        "nvidia.com/gpu", "Kubernetes: what `GPU` is requested as, such as nvidia.com/mig-1g.10gb."
    )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.min_nodes > self.max_nodes:
            message = f"min_nodes ({self.min_nodes}) is above max_nodes ({self.max_nodes})."
            raise option_error(["min_nodes"], message)
        return self


class ClusterConfig(Options):
    """A --cluster file."""

    provider: Literal["local", "kubernetes"] = option(
        "local", "Whether nodes are launched as local processes or as Kubernetes pods."
    )
    node_types: dict[_NodeTypeName, NodeTypeConfig] = option(
        ..., "The types of node that may be launched, by lower-case name."
    )
    upscaling_speed: Float = option(
        0.2, "The limit on pending launches, as a share of the running nodes.", gt=0
    )
    idle_timeout_s: Amount = option(60.0, "A node that is empty for this long is removed.")
    launch_timeout_s: Float = option(
        300.0, "A launch fails if its node has not joined after this long.", gt=0
    )
    boot_s: Amount = option(30.0, "For `simulate`: how long a node takes to join.")
    name: str = option(
        "miniserve",
        "Kubernetes: the prefix of the names of its objects.",
        pattern=_CLUSTER_NAME_PATTERN,
    )
    namespace: str = option(
        "default", "Kubernetes: where the pods run.", pattern=_NAMESPACE_PATTERN
    )
    image: str = option("miniserve", "Kubernetes: the image of the head and the workers.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = option(
        "IfNotPresent", "Kubernetes: when the image is pulled."
    )
    secret_name: str | None = option(
        None, "Kubernetes: an existing Secret with the key `token`.", pattern=_SECRET_PATTERN
    )
    min_available_pods: Int | None = option(
        None, "Kubernetes: for the PodDisruptionBudget. If unset, the sum of min_nodes.", ge=0
    )
    pod_spec: dict[str, Json] = option({}, "Kubernetes: merged into every pod's spec.")
    container_spec: dict[str, Json] = option({}, "Kubernetes: merged into every container.")

    @field_validator("pod_spec", "container_spec")
    @classmethod
    def _check_fields_that_are_read(cls, spec: dict[str, Any]) -> dict[str, Any]:
        if type(spec.get("terminationGracePeriodSeconds", 0)) is not int:
            raise ValueError("should have a whole number as terminationGracePeriodSeconds")
        mounts = spec.get("volumeMounts", [])
        if not isinstance(mounts, list) or not all(isinstance(one, dict) for one in mounts):
            raise ValueError("should have a list of mappings as volumeMounts")
        return spec
