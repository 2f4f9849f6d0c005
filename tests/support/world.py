"""The controller's logic among fake workers and a fake router, on a clock that tests move.

Every message waits on a wire until a test delivers it, and every process takes its next step only
when told to, so any order of events can be played. The promises are checked at each step.
"""

import itertools
import math
from collections import Counter
from functools import partial

from miniserve.config import DeploymentConfig
from miniserve.controller.core import Controller
from miniserve.controller.records import DeploymentRecord, Replica
from miniserve.controller.rollout.replicas import replica_config
from miniserve.controller.routers import SILENCE_S
from miniserve.controller.store import Store
from miniserve.instance.settings import NodeSettings
from miniserve.spec import AppSpec, DeploymentSpec, Source
from miniserve.wire import messages
from tests.support.fake_peers import Router, Wire, Worker, user_part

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
    def __init__(self, keys=(("app", "Model"),), **nodes):
        self.now = 1000.0
        self.settings = NodeSettings(home="", lasting=True)
        self.store = Store(":memory:")
        self.controller = Controller(self.settings, self.store, self.now)
        self.workers = {name: Worker(name, resources) for name, resources in nodes.items()}
        self.router = Router(keys)
        self.allows_exceptions = False
        self._strength = {}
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

    # What can happen.

    def deploy(self, *deployments, app="app"):
        spec = AppSpec(name=app, route_prefix=f"/{app}", deployments=list(deployments))
        self.controller.apply([spec])
        self.step()
        return spec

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
            peer.greet()
        for _ in range(min(down, len(peer.wire.down))):
            peer.obey(peer.wire.down.popleft())
        if peer is self.router and not peer.wire.down:
            peer.caught_up_at = self.now
        for _ in range(min(up, len(peer.wire.up))):
            self.controller.receive(peer.wire, peer.wire.up.popleft())
        if getattr(peer, "has_ended", False):
            self.remove(peer)

    def wait(self, seconds):
        self.now = self.controller.cluster.now = self.now + seconds
        for peer in self.peers:
            peer.beat()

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
        before = {one.key: dict(self._states(one)) for one in self.controller.deployments()}
        sent = {worker: len(worker.wire.down) for worker in self.workers.values() if worker.wire}
        for _ in range(50):
            if self.controller.step():
                break
        else:
            raise AssertionError(f"the controller spins\n{self.describe()}")
        self._check_no_exception()
        self._check_rest()
        self._strength = {key: self._strength[key] for key in before.keys() & self._strength}
        commands = [one for worker in sent for one in list(worker.wire.down)[sent[worker] :]]
        for one in self.controller.deployments():
            self._check_moves(one, before.get(one.key, {}), commands)
            self._check_revisions(one)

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

    def _check_no_exception(self):
        """Containment must not hide a bug, such as an illegal transition, from a test."""
        if not self.allows_exceptions:
            for event in self.controller.cluster.events:
                assert "Traceback" not in event.message, event.message

    def _check_rest(self):
        """The passes that a controller at rest leaves out would have done nothing."""
        controller, cluster = self.controller, self.controller.cluster
        if controller.is_at_rest and not controller.is_recovering:
            progress = {one: one.progressed_at for one in controller.deployments()}
            before = self._findings()
            controller._reconcile()
            has_acted = cluster.is_dirty or cluster._outbox or self.store._changed
            assert not has_acted and self._findings() == before, self.describe()
            for one, moment in progress.items():
                one.progressed_at = moment  # At rest it grows old, and that must do no harm.

    def _findings(self):
        return [
            (one.census, one.has_settled_once, one.shortage, dict(vars(one.health)))
            for one in self.controller.deployments()
        ]

    @staticmethod
    def _states(deployment):
        return ((one.id, one.state) for one in deployment.replicas)

    def _check_moves(self, deployment, before, commands):
        nodes, config = self.controller.cluster.nodes, deployment.spec.config
        replicas = {replica.id: replica for replica in deployment.replicas}
        after = dict(self._states(deployment))
        count = Counter(after.values())
        target = deployment.record.target
        step = max(1, math.floor(config.rolling_update_percentage * target + 1e-9))
        percent = config.max_surge_percent
        surge = step if percent is None else math.ceil(percent * max(1, target) / 100)

        served = {name for name, state in before.items() if state == "running"}
        retired = [
            replicas[name]
            for name in served
            if after.get(name) in ("leaving", "draining")
            and nodes[replicas[name].node_id].leaving_since is None
        ]
        # What it would serve with, had nothing died: losses lower the floor, updates do not.
        strength, slack, serving = self._strength.get(deployment.key, (0, 0, 0))
        lost = serving - len(served) + sum(after.get(name) != "running" for name in served)
        strength = min(target, max(strength - max(0, lost - len(retired)), count["running"]))
        if surge and deployment.key in self._asked_to_stop_first:
            strength = min(strength, len(served))  # A deploy with a surge sets a floor of its own.
        asked = self._asked_to_stop_first
        (asked.discard if surge else asked.add)(deployment.key)
        may_stop_first = not surge or deployment.record.stop_first_from is not None
        slack = max(slack, step * may_stop_first)
        if retired and deployment.retiring_since is None:
            floor = strength - slack if may_stop_first else target
            assert count["running"] >= floor, f"below the floor of {floor}\n{self.describe()}"
        strength *= deployment.retiring_since is None
        slack *= count["running"] < strength
        self._strength[deployment.key] = strength, slack, count["running"]

        own = [one for one in commands if getattr(one, "replica_id", None) in replicas]
        starts = [one for one in own if isinstance(one, messages.StartReplica)]
        if any(not replicas[one.replica_id].is_stand_in for one in starts):
            moving = sum(
                nodes[one.node_id].record.is_draining for one in replicas.values() if one.node_id
            )
            live = count["starting"] + count["running"] + count["resuming"]
            assert live <= max(1, target) + max(surge, moving), f"surged\n{self.describe()}"

        changed = [
            one
            for one in own
            if isinstance(one, messages.ConfigureReplica)
            and user_part(one.config_id) != user_part(replicas[one.replica_id].config_id)
        ]
        assert len(changed) <= step, "more than a step is reconfigured at once"

        router = self.router
        is_live = router.wire and self.now - router.caught_up_at < SILENCE_S
        if is_live and deployment.key in router.fresh:
            stopped = {one.replica_id for one in own if isinstance(one, messages.StopReplica)}
            gently = {name for name in stopped if before.get(name) in ("running", "leaving")}
            assert not gently & set(router.members(deployment.key)), "stopped while still routed to"

    def disagreements(self):
        """How the world differs from one in which everything is done and nothing has leaked."""
        controller = self.controller
        if controller.is_recovering or set(controller.cluster.nodes) != set(self.workers):
            yield "nodes"
        running = {}
        for app in controller.apps.values():
            if app.record.phase not in ("running", "failed"):
                yield f"{app.name} is {app.record.phase}"
            if set(app.deployments) != {spec.name for spec in app.record.spec.deployments}:
                yield f"deployments of {app.name}"
            for spec in app.record.spec.deployments:
                count = 0 if app.record.phase == "failed" else spec.config.initial_count
                found = [
                    process
                    for _, process in self.processes("ready")
                    if (process.start.app, process.start.spec.version) == (app.name, spec.version)
                ]
                ids = sorted(process.report.replica_id for process in found)
                running |= dict.fromkeys(ids, "running")
                if len(ids) != count or sorted(self.router.members((app.name, spec.name))) != ids:
                    yield f"replicas or route of {app.name} {spec.name}"
                if any(one.report.config_id != replica_config(spec).id for one in found):
                    yield f"user_config of {app.name} {spec.name}"
        if {process.report.replica_id for _, process in self.processes()} != set(running):
            yield "processes"
        known = itertools.chain.from_iterable(map(self._states, controller.deployments()))
        if dict(known) != running:
            yield "replicas known"
        elif {one.id: one.state for one in self.store.load(Replica)} != running:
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
        for one in self.controller.deployments():
            lines.append(f"{one.key} wants {one.record.target} of {one.spec.version}")
            lines += [
                f"  {r.id} {r.version} {r.state} on {r.node_id} {r.demand} {r.config_id}"
                for r in one.replicas
            ]
        events = list(self.controller.cluster.events)[-15:]
        return "\n".join(lines + [f"{one.time:g} {one.deployment} {one.message}" for one in events])
