"""The real controller and store, with simulated nodes that start a replica without any delay."""

import random
import time

from comparison import BenchError
from miniserve.config import DeploymentConfig
from miniserve.controller.core import Controller
from miniserve.controller.store import Store
from miniserve.instance.settings import NodeSettings
from miniserve.policy.autoscaling.signals import TICK_S
from miniserve.spec import HEAD_NODE, AppSpec, DeploymentSpec, full_name
from miniserve.wire import messages
from miniserve.wire.channel import decode, encode

_REPLICAS_PER_NODE = 100
_KEY = "app", "Model"


class _Channel:
    """A ControlChannel that keeps what it is sent."""

    def __init__(self):
        self.received = []

    def send(self, message):
        encode(message)  # As a real link does, for each receiver.
        self.received.append(message)

    def close(self):
        raise BenchError("the controller dropped a simulated node.")


class SimulatedCluster:
    """One autoscaled deployment at its floor, and a busy proxy on each node."""

    def __init__(self, replicas):
        self._count = replicas
        self._random = random.Random(0)
        controller = Controller(NodeSettings(home=""), Store(":memory:"), 0)
        self._controller = controller
        names = [HEAD_NODE, *(f"node-{n}" for n in range(1, replicas // _REPLICAS_PER_NODE))]
        self._workers = {name: _Channel() for name in names}
        self._proxies = [_Channel() for _ in names]
        for (name, worker), proxy in zip(self._workers.items(), self._proxies, strict=True):
            resources = {"CPU": _REPLICAS_PER_NODE}
            node_hello = messages.NodeHello(
                node_id=name,
                incarnation=name,
                resources=resources,
                keeps_routes=True,
                reads_route_changes=True,
            )
            controller.receive(worker, node_hello)
            hello = messages.RouterHello(node_id=name, is_proxy=True, reads_route_changes=True)
            controller.receive(proxy, hello)
            controller.receive(proxy, messages.Subscribe(key=_KEY))
        bounds = {"min_replicas": replicas, "max_replicas": 2 * replicas}
        config = DeploymentConfig.parse({"autoscaling_config": bounds})
        spec = DeploymentSpec(name=_KEY[1], config=config).with_version(0)
        controller.apply([AppSpec(name=_KEY[0], deployments=[spec])])
        for _ in range(24):  # Past the time in which a death would count as a crash loop.
            self._tick()

    def time_pass(self):
        """CPU seconds for every node's reports, and a pass over all replicas."""
        self._controller.cluster.is_dirty = True  # A controller at rest would skip the pass.
        return self._timed(self._tick)

    def time_replacement(self):
        """CPU seconds from a replica's death until the route with its successor has been sent."""
        victim = self._random.choice(self._running())
        return self._timed(lambda: self._replace(victim))

    def _timed(self, action):
        began = time.process_time()
        action()
        spent = time.process_time() - began
        if len(self._running()) != self._count:
            raise BenchError(f"{len(self._running())} replicas run, and not {self._count}.")
        return spent

    def _running(self):
        (deployment,) = self._controller.deployments()
        return deployment.replicas.in_state("running")

    def _tick(self):
        controller = self._controller
        controller.cluster.now += TICK_S
        load = messages.DeploymentLoad(
            key=_KEY, area=TICK_S, peak=1, arrivals=25, completed=25, service_s=TICK_S
        )
        acked = controller.cluster.routers.seq
        report = encode(messages.RouterReport(acked=acked, span_s=TICK_S, loads=[load]))
        heartbeat = encode(messages.Heartbeat(cpu={full_name(*_KEY): 0.1}))
        for worker, proxy in zip(self._workers.values(), self._proxies, strict=True):
            controller.receive(worker, decode(heartbeat))
            controller.receive(proxy, decode(report))
            proxy.received.clear()
        self._step()

    def _replace(self, victim):
        death = messages.ReplicaReport(replica_id=victim.id, state="exited")
        self._controller.receive(self._workers[victim.node_id], death)
        self._step()
        self._step()

    def _step(self):
        self._controller.step()
        for worker in self._workers.values():
            commands = worker.received
            worker.received = []
            for command in commands:
                if isinstance(command, messages.StartReplica):
                    ready = messages.ReplicaReport(
                        replica_id=command.replica_id,
                        state="ready",
                        socket=f"/tmp/miniserve-12345678/{command.replica_id}",
                        port=40_000,
                        config_id=command.config.id,
                    )
                    self._controller.receive(worker, ready)
