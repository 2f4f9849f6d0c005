"""The templates that the nodes report (see `warm/`), as they concern one deployment."""

from collections.abc import Iterable, Iterator

from miniserve.controller.nodes import ClusterNode
from miniserve.spec import DeploymentSpec
from miniserve.wire.messages import TemplateInfo


def serves(template: TemplateInfo, app: str, spec: DeploymentSpec) -> bool:
    """True if a new replica of the spec could start from the template."""
    if template.app != app or spec.config.warm_start == "off":
        return False
    if template.kind == "model":
        return template.version == spec.version
    if template.deployments:
        return spec.name in template.deployments
    return not spec.reservation.demand()  # A builder's template has no reservation.


def templates_of(
    nodes: Iterable[ClusterNode], app: str, spec: DeploymentSpec
) -> Iterator[tuple[ClusterNode, TemplateInfo]]:
    for node in nodes:
        for template in node.templates:
            if serves(template, app, spec):
                yield node, template


def saved_s_by_node(
    nodes: Iterable[ClusterNode], app: str, spec: DeploymentSpec
) -> dict[str, float]:
    """What the best template on each open node would save a new replica."""
    saved: dict[str, float] = {}
    for node, template in templates_of(nodes, app, spec):
        if node.is_open:
            saved[node.record.id] = max(template.saved_s, saved.get(node.record.id, 0))
    return saved
