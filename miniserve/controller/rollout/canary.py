"""Carries out one application's canary, through the stages of `canary_stages.py`.

While there is a canary, the application's own deployments keep the stable spec, and those of
`CanarySide` run the new one. Routers divide the requests between the two sides by the share in each
route. A request stays on its side through all its handle calls.

A promotion keeps that promise to its end, because the two versions never share a route:

1. The canary grows by a step, its share rises to match, and the stable side shrinks.
2. When the canary gets every request, the last stable replicas drain, callers first.
3. The application's deployments take the new spec, and take over the canary's replicas.
"""

from collections.abc import Mapping

from miniserve.config import CanaryConfig
from miniserve.controller.cluster import Cluster
from miniserve.controller.records import AppRecord, CanaryRecord, CanaryStage
from miniserve.controller.rollout.canary_side import CanarySide
from miniserve.controller.rollout.canary_stages import changed_deployments, enter_stage
from miniserve.controller.rollout.deployment import Deployment
from miniserve.controller.rollout.faults import Fault
from miniserve.policy import canary as policy
from miniserve.spec import DeploymentSpec
from miniserve.wire.messages import CanarySplit


class Canary:
    """One canary, for as long as `record.canary` describes it."""

    def __init__(
        self,
        cluster: Cluster,
        record: AppRecord,
        stable: Mapping[str, Deployment],
        side: CanarySide,
    ) -> None:
        """`stable` holds the application's own deployments."""
        assert record.canary is not None
        self.state: CanaryRecord = record.canary
        self._cluster = cluster
        self._record = record
        self._stable = stable
        self._side = side
        self._specs = changed_deployments(record.stable, record.spec)
        self._all_requests_since: float | None = None
        """When the promotion gave the canary every request."""
        self._all_requests_seq = 0

    @property
    def deployments(self) -> list[Deployment]:
        """This canary's deployments. There are none until an earlier canary's have retired."""
        if self._side.canary_id != self.state.id:
            return []
        return list(self._side.deployments.values())

    @property
    def has_leftovers(self) -> bool:
        """True while the deployments of an earlier canary are retiring."""
        return bool(self._side.deployments) and not self.deployments

    @property
    def share_in_force(self) -> float:
        """The share for the routers. No request is drawn to wait for a replica that has crashed."""
        if len(self.deployments) < len(self._specs):
            return 0
        if self.state.stage == "promoting":
            return self.state.share
        if all(deployment.replicas.count("running") for deployment in self.deployments):
            return self.state.share
        return 0

    @property
    def seconds_left(self) -> float | None:
        """The time until the check's deadline or the end of the step, if either is running."""
        state = self.state
        duration_s = None
        if state.stage == "preview":
            duration_s = state.check_timeout_s
        elif state.stage == "serving" and state.share == self._step_share:
            duration_s = state.step_duration_s
        if duration_s is None:
            return None
        # A new controller has seen none of the step's requests, so the step begins again.
        began_at = max(state.since, self._cluster.started_at)
        return max(0, began_at + duration_s - self._cluster.now)

    @property
    def _step_share(self) -> float:
        if not self.state.steps:
            return 0
        return self.state.steps[self.state.step] / 100

    # Requests from users

    def pass_check(self) -> None:
        if self.state.steps:
            self._enter("serving", "passed its check")
        else:
            self._enter("promoting", "passed its check, and is taking over")

    def change_steps(self, config: CanaryConfig) -> None:
        """Follow other steps, from their first, when the same spec is deployed again."""
        state = self.state
        is_same = (state.steps, state.step_duration_s) == (config.steps, config.duration_s)
        if is_same or state.stage == "promoting" or not self._specs:
            return
        state.steps = config.steps
        state.step_duration_s = config.duration_s
        state.step = 0
        if state.stage == "serving":
            state.since = self._cluster.now
        self._save()

    def promote(self) -> None:
        self._enter("promoting", "is promoted")

    # Failures

    def fault(self) -> Fault | None:
        """A fault if the check has not reported in time, or if the canary has no room to run."""
        if self.state.stage == "preview" and self.seconds_left == 0:
            return Fault(f"its check did not finish within {self.state.check_timeout_s:g} s.")
        for deployment in self.deployments + self._added_on_trial():
            if self.is_blocked(deployment) and not deployment.replicas.count("running"):
                return Fault(
                    f"there is no room for a replica of {deployment.spec.name} beside the stable "
                    f"ones: {deployment.shortage}. Add room, or deploy without a canary or a check."
                )
        return None

    def _added_on_trial(self) -> list[Deployment]:
        """The deployments that only the new spec has, until their first replica is ready."""
        if self._record.stable is None:
            return []
        return [
            deployment
            for deployment in self._stable.values()
            if deployment.record.generation == self._record.generation
            and deployment.record.needs_trial
        ]

    def is_blocked(self, deployment: Deployment) -> bool:
        """True if a replica fits nowhere, and no exit or new node is about to make room for it."""
        cluster = self._cluster
        if not deployment.shortage or deployment.census.starting:
            return False
        if cluster.can_launch_node_for(deployment.replicas.demand(deployment.spec)):
            return False
        for node in cluster.nodes.values():
            if any(replica.state in ("leaving", "draining") for replica in node.replicas.values()):
                return False
        return True

    # The pass

    def reconcile_side(self) -> None:
        """Run the canary's deployments, callees first. An earlier canary's must retire first."""
        if self.has_leftovers:
            self._side.retire()
            return
        for spec in self._specs:
            is_new = spec.name not in self._side.deployments
            if is_new and not all(self._has_started(callee) for callee in spec.callees):
                continue
            count = self._count_for(spec)
            deployment = self._side.run(spec, self.state.id, self._record.generation, count)
            self._match_stable_load(deployment)
            deployment.cpu_share = self.state.share
            deployment.reconcile()

    def limit_stable(self, deployment: Deployment) -> None:
        """Give one of the application's own deployments its part of the replicas and the CPU."""
        name = deployment.spec.name
        if name not in self._side.deployments or not self.deployments:
            return
        deployment.cpu_share = 1 - self.state.share
        if self._may_drain(name):
            deployment.count_limit = 0
        elif self.state.stage == "promoting":
            full = deployment.spec.initial_count
            if deployment.spec.config.scaling:
                full = max(full, self.state.full_counts.get(name, deployment.record.target))
            deployment.count_limit = policy.stable_count(full, self.state.share)

    def split_for(self, name: str) -> CanarySplit:
        has_replicas = name in self._side.deployments
        return CanarySplit(id=self.state.id, share=self.share_in_force, has_replicas=has_replicas)

    def advance(self) -> None:
        """Move to the next stage, step or share, if it is due."""
        state = self.state
        if state.stage == "promoting":
            self._raise_share()
        elif state.stage == "serving" and state.share and not self.share_in_force:
            state.since = self._cluster.now  # The step begins again when requests can reach it.
        elif self.has_leftovers or not self._is_ready():
            return
        elif state.stage == "starting" and state.check_timeout_s is not None:
            self._enter("preview", "is ready for its check")
        elif state.stage == "starting":
            self._enter("serving", "is ready as a canary")
        elif state.stage == "serving" and state.share != self._step_share:
            state.share = self._step_share
            state.since = self._cluster.now
            self._note(f"gets {state.steps[state.step]:g}% of the requests")
        elif state.stage == "serving" and self.seconds_left == 0:
            self._end_step()

    def _end_step(self) -> None:
        if self.state.step + 1 == len(self.state.steps):
            self._enter("promoting", "has finished its last step, and is promoted")
            return
        self.state.step += 1
        self._save()

    def _is_ready(self) -> bool:
        """True if every deployment that the canary adds or changes has its replicas."""
        return all(self._has_started(spec.name) for spec in self._record.spec.deployments)

    def _has_started(self, name: str) -> bool:
        if any(spec.name == name for spec in self._specs):
            deployment = self._side.deployments.get(name)
            if deployment is None or not self.deployments or deployment.census.starting:
                return False
            # A canary that has room for only some of its replicas goes on with those.
            has_all_that_fit = deployment.census.ready > 0 and self.is_blocked(deployment)
            return deployment.is_settled or has_all_that_fit
        if self._record.stable and self._record.stable.find(name):
            return True
        return name in self._stable and self._stable[name].is_settled

    def _count_for(self, spec: DeploymentSpec) -> int:
        if self.state.stage == "promoting":
            full = self._full_count(spec)
            step = self._stable[spec.name].pacer.step_size(full)
            return policy.promotion_count(full, self.state.share, step)
        full = spec.initial_count
        if spec.config.scaling:
            full = spec.config.scaling.min_replicas
        return policy.canary_count(full, self._step_share)

    def _match_stable_load(self, deployment: Deployment) -> None:
        """Before its share rises, scale an autoscaled canary for the load that it will get."""
        is_rising = self.state.stage != "promoting" and self.state.share != self._step_share
        if is_rising and self.state.stage != "preview":
            stable_target = self._stable[deployment.spec.name].record.target
            extra = int(stable_target * (self._step_share - self.state.share))
            deployment.target_control.raise_to(extra, "for the canary's next share")

    # The promotion

    def _full_count(self, spec: DeploymentSpec) -> int:
        """The replicas that the new version needs for every request."""
        scaling = spec.config.scaling
        if scaling is None:
            return spec.initial_count
        counts = self.state.full_counts
        if spec.name not in counts:
            # Noted once, since the autoscalers change both targets as the share moves.
            stable = self._stable[spec.name]
            stable_count = stable.record.target
            if stable.shortage:  # The rest of its target fits nowhere, and serves nothing.
                stable_count = stable.census.ready + stable.census.starting
            count = max(1, scaling.min_replicas, stable_count)
            if spec.name in self._side.deployments:
                count = max(count, self._side.deployments[spec.name].record.target)
            counts[spec.name] = min(count, scaling.max_replicas)
            self._save()
        return counts[spec.name]

    def _raise_share(self) -> None:
        if self.has_leftovers or len(self.deployments) < len(self._specs):
            return
        counts = []
        for spec in self._specs:
            deployment = self._side.deployments[spec.name]
            full = self._full_count(spec)
            ready = deployment.census.ready
            if ready and self.is_blocked(deployment):
                # Only stopping stable replicas can make room, so the share runs one replica ahead.
                ready = max(ready, policy.promotion_count(full, self.state.share, step=1))
            counts.append((ready, full))
        share = policy.promoted_share(self.state.share, counts)
        if share != self.state.share:
            self.state.share = share
            self._all_requests_since = None
            self._save()
        elif self._all_requests_since is None and all(ready >= full for ready, full in counts):
            self._all_requests_since = self._cluster.now
            self._all_requests_seq = self._cluster.routers.seq
            self._cluster.is_dirty = True

    def _may_drain(self, name: str) -> bool:
        """True if no request that began on the stable side can still need this deployment."""
        cluster = self._cluster
        if self._all_requests_since is None or self._record.stable is None:
            return False
        if not cluster.routers.have_acked(self._all_requests_seq, cluster.now):
            return False
        waited_s = cluster.now - self._all_requests_since
        names = [spec.name for spec in self._record.stable.deployments]
        for caller_name in names[names.index(name) + 1 :]:
            caller = self._stable[caller_name]
            if caller_name in self._side.deployments:
                if caller.replicas:
                    return False
                continue
            # A shared caller has requests of both sides, so only their age tells them apart.
            may_wait = waited_s < caller.spec.config.graceful_shutdown_timeout_s
            if may_wait and caller.traffic.oldest_s > waited_s:
                return False
        return True

    @property
    def is_complete(self) -> bool:
        """True if the promotion has left no stable replica that could take a request."""
        if self.state.stage != "promoting" or self._all_requests_since is None:
            return False
        for spec in self._specs:
            stable = self._stable[spec.name]
            is_stopping = [replica.state in ("leaving", "draining") for replica in stable.replicas]
            if stable.count_limit != 0 or not all(is_stopping):
                return False
        return True

    # Bookkeeping

    def _enter(self, stage: CanaryStage, text: str) -> None:
        enter_stage(self.state, stage, self._cluster.now)
        self._note(text)

    def _note(self, text: str) -> None:
        spec = self._record.spec
        self._cluster.record_event("deploy", f"{spec.version} {text}", app=spec.name)
        self._save()

    def _save(self) -> None:
        self._cluster.store.put(self._record)
        self._cluster.is_dirty = True
