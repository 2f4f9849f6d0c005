"""Fake workers and a fake router, for the world of `world.py`."""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

from miniserve.wire import messages
from miniserve.wire.messages import FAILED_CONFIG, DeploymentLoad, ReplicaReport


def user_part(config_id):
    return config_id.partition(":")[0]


class Wire:
    """One connection. The controller holds it as a ControlChannel."""

    def __init__(self):
        self.down, self.up = deque(), deque()
        self.is_closed = False

    def send(self, message):
        self.down.append(message)

    def close(self):
        self.is_closed = True


@dataclass
class Process:
    start: messages.StartReplica
    report: ReplicaReport
    has_served: bool = False
    orders: deque = field(default_factory=deque)

    def fate(self):
        return self.start.spec.source.args["code"], str(self.start.config.user_config)


class Peer:
    wire = None
    is_cut_off = False

    def tell(self, message):
        if self.wire:
            self.wire.up.append(message)


class Worker(Peer):
    _incarnations = itertools.count()

    def __init__(self, name, resources):
        self.name, self.resources = name, resources
        self.incarnation = str(next(self._incarnations))
        self.processes = {}
        self.is_leaving = self.has_ended = False

    def greet(self):
        hello = messages.NodeHello(
            node_id=self.name,
            incarnation=self.incarnation,
            resources=self.resources,
            is_leaving=self.is_leaving,
            replicas=[process.report for process in self.processes.values()],
        )
        self.tell(hello)

    def beat(self):
        if self.wire and not self.wire.up and self.name != "head":
            self.tell(messages.Heartbeat())

    def obey(self, command):
        process = self.processes.get(getattr(command, "replica_id", None))
        match command:
            case messages.StartReplica() if not process:
                report = ReplicaReport(replica_id=command.replica_id, state="starting")
                self.processes[command.replica_id] = Process(command, report)
                self.tell(report)
                self._check_room()
            case messages.StopReplica() if process:
                process.orders.append(command)
                if process.report.state != "unhealthy":
                    self.update(process, state="stopping")
            case messages.ConfigureReplica() | messages.ResumeReplica() if process:
                process.orders.append(command)
            case messages.Shutdown():
                assert not any(one.report.state == "ready" for one in self.processes.values())
                self.has_ended = True

    def advance(self, process):
        """The process does the next thing that it has to do, if there is one."""
        state, orders = process.report.state, process.orders
        if state == "starting":
            if any(part.startswith("raises") for part in process.fate()):
                self.end(process, "ValueError: no weights")
            elif not any(part.startswith("hangs") for part in process.fate()):
                process.has_served = True
                self.update(process, state="ready", config_id=process.start.config_id)
        elif state == "stopping" and process.has_served and self._take_resume(orders):
            self.update(process, state="ready")
        elif state != "ready":
            self.end(process, "The process exited with code 0.")
        elif orders and isinstance(orders[0], messages.ConfigureReplica):
            self._reconfigure(process, orders[0])
        elif orders and isinstance(orders.popleft(), messages.StopReplica):
            self.end(process, "The process exited with code 0.")

    @staticmethod
    def _take_resume(orders):
        resumes = [one for one in orders if isinstance(one, messages.ResumeReplica)]
        if resumes:
            earlier = list(orders)[: orders.index(resumes[0]) + 1]
            for order in earlier:
                if not isinstance(order, messages.ConfigureReplica):
                    orders.remove(order)
        return bool(resumes)

    def _reconfigure(self, process, command):
        config = command.config
        is_called = user_part(command.config_id) != user_part(process.report.config_id)
        if is_called and config.user_config == "hangs":
            return
        process.orders.popleft()
        error = "ValueError: bad setting" if is_called and config.user_config == "raises" else ""
        config_id = FAILED_CONFIG if error else command.config_id
        process.report = process.report.model_copy(update={"config_id": config_id})
        self.tell(process.report.model_copy(update={"state": "configured", "error": error}))

    def update(self, process, **changes):
        process.report = process.report.model_copy(update=changes)
        self.tell(process.report)

    def end(self, process, error):
        del self.processes[process.report.replica_id]
        self.update(process, state="exited", error=error)

    def _check_room(self):
        used = Counter()
        for start in (process.start for process in self.processes.values()):
            demand = start.spec.reservation.demand(default_cpus=0)
            used.update(demand)
            used.update(dict.fromkeys(start.gpus, min(1, demand.get("GPU", 0))))
        room = self.resources | dict.fromkeys(range(int(self.resources.get("GPU", 0))), 1)
        assert all(used[name] <= room.get(name, 0) for name in used), f"{self.name} is overbooked"


class Router(Peer):
    def __init__(self, keys):
        self.keys = keys
        self.routes, self.fresh, self.in_flight = {}, set(), {}
        self.acked = 0
        self.caught_up_at = 0

    def greet(self):
        self.acked, self.fresh = 0, set()
        self.tell(messages.RouterHello(node_id="head", is_proxy=True))
        for key in self.keys:
            self.tell(messages.Subscribe(key=key))

    def beat(self):
        loads = [
            DeploymentLoad(key=key, area=count, peak=count, queued=count)
            for key, count in self.in_flight.items()
            if count
        ]
        self.tell(messages.RouterReport(acked=self.acked, span_s=1, loads=loads))

    def obey(self, news):
        if isinstance(news, messages.Route):
            self.routes[news.key] = news
            self.fresh.add(news.key)
        self.acked = news.seq
        self.beat()

    def members(self, key):
        return [one.replica_id for one in self.routes[key].replicas] if key in self.routes else []
