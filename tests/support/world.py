"""The controller's logic among fake workers and a fake router, on a clock that tests move.

Every message waits on a wire until a test delivers it, and every process takes its next step only
when told to, so any order of events can be played. The promises are checked at each step.
"""

import math
from bisect import bisect_left
from collections import Counter
from functools import partial

from miniserve.config import DeploymentConfig
from miniserve.controller.core import Controller
from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.controller.rollout.replicas import replica_config
from miniserve.controller.routers import SILENCE_S
from miniserve.controller.store import Store
from miniserve.instance.settings import NodeSettings
from miniserve.spec import AppSpec, DeploymentSpec, DeployOptions, Source, user_config_hash
from miniserve.wire import messages
from tests.support.fake_peers import Router, Wire, Worker

DEADLINE_S = 12
WINDOW_S = 6


def deployment(name="Model", code="good", callees=(), **options):
    """Code, or a user_config, that begins with `raises` or `hangs` does so."""
    times = {"progress_deadline_s": DEADLINE_S, "rollback_window_s": WINDOW_S}
    return DeploymentSpec(
        name=name,
        config=DeploymentConfig.parse(times | options),
        source=Source(args={"code": code}),
        callees=list(callees),
        can_reconfigure=True,
    ).with_version(0)


class World:
    """A controller, a router that subscribes to `keys`, and a worker for each of `nodes`."""

    def __init__(self, keys=(("app", "Model"),), **nodes):
        self.now = 1000.0
        self.settings = NodeSettings(home="", lasting=True)
        self.store = Store(":memory:")
        self.controller = Controller(self.settings, self.store, self.now)
        self.workers = {name: Worker(name, resources) for name, resources in nodes.items()}
        self.router = Router([*keys, *map(messages.canary_key, keys)])
        self.allows_exceptions = False
        self._strength = {}
        self._promoting = set()
        self._asked_to_stop_first = set()
        self.run(1)

    @property
    def peers(self):
        return [*self.workers.values(), self.router]

    def processes(self, *states):
        return [
            (worker, process)
            for worker in self.workers.values()
            for process in worker.processes.values()
            if not states or process.report.state in states
        ]

    def find(self, name="Model", app="app"):
        return self.controller.apps[app].deployments[name]

    def phase(self, app="app"):
        return self.controller.apps[app].record.phase

    def canary(self, app="app"):
        return self.controller.apps[app].record.canary

    # What can happen.

    def deploy(self, *deployments, app="app", **options):
        """`options` are those of `DeployOptions`."""
        spec = AppSpec(name=app, route_prefix=f"/{app}", deployments=list(deployments))
        if options:
            spec.deploy_options = DeployOptions.model_validate(options)
        self.controller.apply([spec])
        self.step()
        return spec

    def report_calls(self, key, version, requests, errors=0, service_s=0.01):
        """Have the router report calls that ended at replicas of one version."""
        bucket = bisect_left(messages.LATENCY_BUCKETS, service_s)
        part = messages.RevisionLoad(
            version=version,
            requests=requests,
            errors=errors,
            service_times=[0] * bucket + [requests],
            other_times=[0] * bucket + [errors],
        )
        load = messages.DeploymentLoad(key=key, peak=1, revisions=[part])
        self.router.send(messages.RouterReport(acked=self.router.acked, span_s=1, loads=[load]))

    def restart_controller(self):
        self.store._changed.clear()  # What was not committed died with the process.
        self.controller = Controller(self.settings, self.store, self.now)
        for peer in self.peers:
            peer.wire = None

    def hang_up(self, peer):
        if peer.wire:
            self.controller.on_disconnect(peer.wire)
        peer.wire = None

    def remove(self, worker):
        self.hang_up(worker)
        del self.workers[worker.name]

    def exchange(self, peer, up=math.inf, down=math.inf):
        """Deliver so many of the messages that wait in each direction."""
        if peer.is_cut_off:
            return
        if peer.wire and peer.wire.is_closed:
            self.hang_up(peer)
        if not peer.wire:
            peer.wire = Wire()
            peer.send_hello()
        for _ in range(min(down, len(peer.wire.down))):
            peer.handle_message(peer.wire.down.popleft())
        for _ in range(min(up, len(peer.wire.up))):
            self.controller.receive(peer.wire, peer.wire.up.popleft())
        # To the controller, a router whose acks have not arrived is silent.
        if peer is self.router and not (peer.wire.down or peer.wire.up):
            peer.caught_up_at = self.now
        if getattr(peer, "has_ended", False):
            self.remove(peer)

    def wait(self, seconds):
        self.now += seconds
        self.controller.cluster.now = self.now
        for peer in self.peers:
            peer.report()

    def turn(self):
        """Every message arrives, and every process takes one step."""
        for worker, process in self.processes():
            worker.advance(process)
        for peer in self.peers:
            self.exchange(peer)
        self.step()

    def run(self, seconds):
        for _ in range(seconds):
            self.wait(1)
            for _ in range(3):
                self.turn()

    def run_until(self, condition, seconds=120):
        for _ in range(seconds * 4):
            if condition():
                return
            self.wait(0.25)
            self.turn()
        raise AssertionError(f"still false after {seconds} s\n{self.describe()}")

    def jumble(self, random, events):
        """Single events, in any order."""
        for _ in range(events):
            choices = [partial(self.wait, random.choice([0.05, 0.25, 0.6])), self.turn]
            choices += [partial(worker.advance, process) for worker, process in self.processes()]
            for peer in self.peers:
                choices += [partial(self.exchange, peer, *random.choices([0, 1, 9], k=2))] * 2
            random.choice(choices)()
            if random.random() < 0.7:
                self.step()

    # The promises.

    def step(self):
        """Step the controller until it has nothing left to do, and check what it did."""
        before = {
            deployment.key: self._states(deployment) for deployment in self.controller.deployments()
        }
        self._promoting = {
            name
            for name, app in self.controller.apps.items()
            if app.record.canary and app.record.canary.stage == "promoting"
        }
        connected = [worker for worker in self.workers.values() if worker.wire]
        already_sent = {worker: len(worker.wire.down) for worker in connected}
        for _ in range(50):
            if self.controller.step():
                break
        else:
            raise AssertionError(f"the controller spins\n{self.describe()}")
        self._check_no_exception()
        self._check_rest()
        self._strength = {key: self._strength[key] for key in before.keys() & self._strength}
        commands = []
        for worker in connected:
            commands += list(worker.wire.down)[already_sent[worker] :]
        for deployment in self.controller.deployments():
            self._check_moves(deployment, before.get(deployment.key, {}), commands)
            self._check_revisions(deployment)
            self._check_steadiness(deployment)
            self._check_route(deployment)
        for app in self.controller.apps.values():
            self._check_canary(app)

    def _check_canary(self, app):
        """No route mixes a canary with the stable version, which is untouched until a promotion."""
        canary = app.record.canary
        if canary is None or self.controller.is_recovering or self.controller.cluster.is_closing:
            return
        for spec in app.record.stable.deployments if app.record.stable else ():
            stable = app.deployments[spec.name]
            assert stable.spec.version == spec.version, self.describe()
            assert canary.stage == "promoting" or stable.count_limit is None, self.describe()
        for deployment in app.canary_deployments.values():
            assert {replica.version for replica in deployment.replicas} <= {deployment.spec.version}
        if canary.stage in ("starting", "preview"):
            assert not any(stable.split.share for stable in app.deployments.values())

    def _check_revisions(self, deployment):
        revisions = deployment.revisions
        assert revisions.current.spec == deployment.spec
        for revision in revisions:
            assert {replica.version for replica in revision.replicas.values()} <= {revision.version}
            running = {replica.id for replica in revision.in_state("running")}
            assert revision.endpoints.keys() == running
            has_role = revision is revisions.current or revisions.is_rollback_target(revision)
            assert has_role or revision.replicas or self.controller.is_recovering, (
                "a revision leaks"
            )

    @staticmethod
    def _check_steadiness(deployment):
        """A pass skips only replicas that need nothing."""
        replicas = deployment.replicas
        assert sorted([*replicas.steady, *replicas.unsteady]) == sorted(one.id for one in replicas)
        assert all(map(deployment.grouping.is_steady, replicas.steady.values()))

    def _check_route(self, deployment):
        """The route, which is built from changes, lists the replicas in service."""
        if self.controller.is_recovering:
            return
        running = sorted(deployment.replicas.in_state("running"), key=lambda one: one.ready_order)
        in_service = [replica.id for replica in running if not replica.is_out_of_service]
        router = self.router
        is_current = router.wire and not router.wire.down and deployment.key in router.fresh
        if in_service and is_current and not self.allows_exceptions:
            assert router.members(deployment.key) == in_service, self.describe()

    def _check_no_exception(self):
        """Containment must not hide a bug, such as an illegal transition, from a test."""
        if not self.allows_exceptions:
            for event in self.controller.cluster.events:
                assert "Traceback" not in event.message, event.message

    def _check_rest(self):
        """The passes that a controller at rest leaves out would have done nothing."""
        controller = self.controller
        cluster = controller.cluster
        if not controller.is_at_rest or controller.is_recovering:
            return
        progressed_at = {
            deployment: deployment.progressed_at for deployment in controller.deployments()
        }
        before = self._findings()
        controller._reconcile()
        has_acted = cluster.is_dirty or cluster._outbox or self.store._changed
        assert not has_acted and self._findings() == before, self.describe()
        # Without this extra pass the times would have grown old, and that must do no harm.
        for deployment, moment in progressed_at.items():
            deployment.progressed_at = moment

    def _findings(self):
        return [
            (
                deployment.census,
                deployment.has_settled_once,
                deployment.shortage,
                dict(vars(deployment.health)),
            )
            for deployment in self.controller.deployments()
        ]

    @staticmethod
    def _states(deployment):
        return {replica.id: replica.state for replica in deployment.replicas}

    def _check_moves(self, deployment, before, commands):
        """Check one step of a deployment. `before` has the states of its replicas before it."""
        config = deployment.spec.config
        target = deployment.record.target
        step = max(1, math.floor(config.rolling_update_percentage * target + 1e-9))
        surge = step
        if config.max_surge_percent is not None:
            surge = math.ceil(config.max_surge_percent * max(1, target) / 100)
        replicas = {replica.id: replica for replica in deployment.replicas}
        own = [command for command in commands if getattr(command, "replica_id", None) in replicas]
        self._check_floor(deployment, replicas, before, step, surge)
        self._check_surge(replicas, own, target, surge)
        self._check_reconfigure_step(replicas, own, step)
        self._check_unrouted_before_stop(deployment, before, own)

    def _check_floor(self, deployment, replicas, before, step, surge):
        """An update stops no replica that is needed to keep the target, or the stop-first floor."""
        nodes = self.controller.cluster.nodes
        key = deployment.key
        target = deployment.record.target
        if deployment.count_limit is not None or deployment.record.app in self._promoting:
            # Two deployments carry the load between them. `test_canary.py` checks their sum.
            self._strength.pop(key, None)
            return
        after = self._states(deployment)
        running = Counter(after.values())["running"]
        served = {replica_id for replica_id, state in before.items() if state == "running"}
        retired = [
            replica_id
            for replica_id in served
            if after.get(replica_id) in ("leaving", "draining")
            and nodes[replicas[replica_id].node_id].leaving_since is None
            and not replicas[replica_id].sickness
        ]

        # Strength is what the deployment would serve with if it were not being updated. Losses
        # lower it, and updates do not. Slack is how far stop-first may go below it.
        strength, slack, last_running = self._strength.get(key, (0, 0, 0))
        stopped_serving = [name for name in served if after.get(name) != "running"]
        lost = last_running - len(served) + len(stopped_serving) - len(retired)
        strength = min(target, max(strength - max(0, lost), running))
        if not surge:
            self._asked_to_stop_first.add(key)
        elif key in self._asked_to_stop_first:
            strength = min(strength, len(served))  # A deploy with a surge sets a floor of its own.
            self._asked_to_stop_first.remove(key)
        if deployment.shortage and not (deployment.census.old or deployment.census.stopping):
            strength = running  # The update is over, and no more of its replicas fit.
        floor = target
        if not surge or deployment.record.stop_first_from is not None:
            slack = max(slack, step)
            floor = strength - slack
        if deployment.is_retiring:
            strength = 0
        elif retired:
            assert running >= floor, f"below the floor of {floor}\n{self.describe()}"
        if running >= strength:
            slack = 0
        self._strength[key] = (strength, slack, running)

    def _check_surge(self, replicas, commands, target, surge):
        """Only a stand-in is started beyond the target and the surge."""
        nodes = self.controller.cluster.nodes
        starts = [command for command in commands if isinstance(command, messages.StartReplica)]
        if all(replicas[start.replica_id].is_stand_in for start in starts):
            return
        placed = [replica for replica in replicas.values() if replica.node_id]
        placed = [replica for replica in placed if not replica.is_out_of_service]
        moving = [replica for replica in placed if nodes[replica.node_id].record.is_draining]
        count = Counter(replica.state for replica in placed)
        live = count["starting"] + count["running"] + count["resuming"]
        assert live <= max(1, target) + max(surge, len(moving)), f"surged\n{self.describe()}"

    @staticmethod
    def _check_reconfigure_step(replicas, commands, step):
        changed = [
            command
            for command in commands
            if isinstance(command, messages.ConfigureReplica)
            and user_config_hash(command.config_id)
            != user_config_hash(replicas[command.replica_id].config_id)
        ]
        assert len(changed) <= step, "more than a step is reconfigured at once"

    def _check_unrouted_before_stop(self, deployment, before, commands):
        router = self.router
        is_live = router.wire and self.now - router.caught_up_at < SILENCE_S
        if not is_live or deployment.key not in router.fresh:
            return
        stopped = {
            command.replica_id
            for command in commands
            if isinstance(command, messages.StopReplica)
            and before.get(command.replica_id) in ("running", "leaving")
        }
        assert not stopped & set(router.members(deployment.key)), "stopped while still routed to"

    def disagreements(self):
        """How the world differs from one in which everything is done and nothing has leaked."""
        controller = self.controller
        if controller.is_recovering or set(controller.cluster.nodes) != set(self.workers):
            yield "nodes"
        running = {}
        for app in controller.apps.values():
            if app.record.phase not in ("running", "failed"):
                yield f"{app.name} is {app.record.phase}"
            if app.canary_deployments:
                yield f"canary of {app.name}"
            if set(app.deployments) != {spec.name for spec in app.record.spec.deployments}:
                yield f"deployments of {app.name}"
            for spec in app.record.spec.deployments:
                count = 0 if app.record.phase == "failed" else spec.config.initial_count
                ready = [
                    process
                    for _, process in self.processes("ready")
                    if (process.start.app, process.start.spec.version) == (app.name, spec.version)
                ]
                ids = sorted(process.report.replica_id for process in ready)
                running |= dict.fromkeys(ids, "running")
                if len(ids) != count or sorted(self.router.members((app.name, spec.name))) != ids:
                    yield f"replicas or route of {app.name} {spec.name}"
                if any(process.report.config_id != replica_config(spec).id for process in ready):
                    yield f"user_config of {app.name} {spec.name}"
        if {process.report.replica_id for _, process in self.processes()} != set(running):
            yield "processes"
        known = {}
        for deployment in controller.deployments():
            known.update(self._states(deployment))
        if known != running:
            yield "replicas known"
        elif {replica.id: replica.state for replica in self.store.load(Replica)} != running:
            yield "replicas stored"
        elif len(self.store.load(DeploymentRecord)) != len(list(controller.deployments())):
            yield "deployments stored"
        for node in controller.cluster.nodes.values():
            if not node.replicas and node.capacity.free != node.record.resources:
                yield f"reservations on {node.record.id}"

    def settle(self):
        self.run_until(lambda: not any(self.disagreements()))

    def describe(self):
        lines = [f"at {self.now:g}: {list(self.disagreements())}"]
        for deployment in self.controller.deployments():
            target = deployment.record.target
            lines.append(f"{deployment.key} wants {target} of {deployment.spec.version}")
            for replica in deployment.replicas:
                lines.append(
                    f"  {replica.id} {replica.version} {replica.state} on {replica.node_id} "
                    f"{replica.demand} {replica.config_id}"
                )
        for event in list(self.controller.cluster.events)[-15:]:
            lines.append(f"{event.time:g} {event.deployment} {event.message}")
        return "\n".join(lines)
