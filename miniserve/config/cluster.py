"""The options of a --cluster file."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from miniserve.config.base import Options
from miniserve.config.errors import fault
from miniserve.config.fields import Amount, Float, Int, Json, _option


class NodeTypeConfig(Options):
    """One entry under `node_types` in a --cluster file."""

    resources: dict[str, Amount] = _option(..., "What one node offers, such as `{CPU: 4}`.")
    max_nodes: Int = _option(..., "The most nodes of this type.", ge=0)
    min_nodes: Int = _option(0, "The fewest.", ge=0)
    node_selector: dict[str, str] = _option({}, "Kubernetes: labels of the machines to run on.")

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.min_nodes > self.max_nodes:
            text = f"min_nodes ({self.min_nodes}) is above max_nodes ({self.max_nodes})."
            raise fault("min_nodes", text)
        return self


class ClusterConfig(Options):
    """A --cluster file."""

    provider: Literal["local", "kubernetes"] = _option("local", "Where nodes come from.")
    node_types: dict[
        Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?$")], NodeTypeConfig
    ] = _option(..., "The kinds of node that may be launched, by lower-case name.")
    upscaling_speed: Float = _option(0.2, "Pending launches as a share of running nodes.", gt=0)
    idle_timeout_s: Amount = _option(60.0, "An empty node is removed after this.")
    launch_timeout_s: Float = _option(300.0, "A node that has not joined by then failed.", gt=0)
    boot_s: Amount = _option(30.0, "For `simulate`: how long a node takes to join.")
    name: str = _option(
        "miniserve",
        "Kubernetes: how the names of its objects begin.",
        pattern=r"^[a-z]([a-z0-9-]{0,22}[a-z0-9])?$",
    )
    namespace: str = _option(
        "default",
        "Kubernetes: where the pods run.",
        pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$",
    )
    image: str = _option("miniserve", "Kubernetes: the image of the head and the workers.")
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = _option(
        "IfNotPresent", "Kubernetes: when the image is pulled."
    )
    pod_spec: dict[str, Json] = _option({}, "Kubernetes: merged into every pod's spec.")
    container_spec: dict[str, Json] = _option({}, "Kubernetes: merged into every container.")
