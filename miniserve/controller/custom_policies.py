"""Asking users' autoscaling policies for their wishes. The head's worker runs their processes."""

from collections import defaultdict
from typing import Any, NoReturn, cast

import anyio
from anyio.abc import TaskGroup

from miniserve.controller.core import Controller
from miniserve.controller.mailbox import Mailbox
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import headline
from miniserve.exceptions import MiniserveError
from miniserve.spec import HEAD_NODE, DeploymentSpec, digest
from miniserve.wire.channel import Channel
from miniserve.wire.messages import NO_CANARY, CallInApp

_INTERVAL_S = 0.5
_INTERVAL_WITHOUT_POLICIES_S = 2
_PAUSE_AFTER_FAILURE_S = 1
ANSWER_TIMEOUT_S = 600
"""The worker limits the call itself. This also covers installing packages."""


def question_for(app: str, spec: DeploymentSpec) -> CallInApp | None:
    """The question that only imports the deployment's policy. None if it has no policy."""
    scaling = spec.config.scaling
    if scaling is None or scaling.policy is None:
        return None
    setup = scaling.policy.model_dump() | {"app": app, "is_shared": spec.shares_policy}
    entry = "miniserve.app.policy_host:PolicyHost"
    return CallInApp(app=app, source=spec.source, entry=entry, setup=setup, argument={})


class CustomPolicies:
    def __init__(self, controller: Controller, mailbox: Mailbox) -> None:
        self._controller = controller
        self._mailbox = mailbox
        self._asking: set[tuple[str, str]] = set()

    async def run(self, tasks: TaskGroup) -> NoReturn:
        while True:
            groups = self._group_deployments()
            for key in groups.keys() - self._asking:
                self._asking.add(key)
                tasks.start_soon(self._ask, key, groups[key])
            await anyio.sleep(_INTERVAL_S if groups else _INTERVAL_WITHOUT_POLICIES_S)

    def _group_deployments(self) -> dict[tuple[str, str], list[Deployment]]:
        """Those that share their application's policy are asked about together."""
        groups = defaultdict(list)
        for one in self._controller.deployments():
            if one.target_control.custom and one.record.canary_id == NO_CANARY:
                groups[one.record.app, "" if one.spec.shares_policy else one.spec.name].append(one)
        return groups

    async def _ask(self, key: tuple[str, str], deployments: list[Deployment]) -> None:
        wishes: dict[str, float] = {}
        error = None
        try:
            wishes = await self._call_policy(key, deployments)
        except OSError:  # The head's worker is away, which is not the policy's fault.
            pass
        except MiniserveError as failure:
            error = f"The autoscaling policy failed, so the count is kept: {headline(str(failure))}"

        def apply() -> None:
            for deployment in deployments:
                if deployment.target_control.custom is not None:
                    deployment.target_control.custom.wish = wishes.get(deployment.spec.name)
                    deployment.problems.set_policy_error(error)

        self._mailbox.tell(apply)
        if error:
            await anyio.sleep(_PAUSE_AFTER_FAILURE_S)
        self._asking.remove(key)

    async def _call_policy(self, key: tuple[str, str], deployments: list[Deployment]) -> Any:
        cluster = self._controller.cluster
        question = question_for(key[0], deployments[0].spec)
        head = cluster.nodes.get(HEAD_NODE)
        if question is None or head is None or head.channel is None:
            return {}
        question.key = digest(key, question.setup, deployments[0].spec.version)
        for one in deployments:
            if one.target_control.custom is not None:
                running = [replica.id for replica in one.replicas.in_state("running")]
                inputs = one.target_control.custom.inputs(cluster.now, one.record.target, running)
                question.argument[one.spec.name] = inputs
        return await cast(Channel, head.channel).ask(question, ANSWER_TIMEOUT_S)
