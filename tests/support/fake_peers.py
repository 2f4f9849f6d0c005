"""Fake workers and a fake router, for the world of `world.py`.

They speak the real messages, but act only when the world tells them to.
"""

import itertools
from collections import Counter, deque
from dataclasses import dataclass, field

from miniserve.spec import user_config_hash
from miniserve.wire import messages
from miniserve.wire.messages import FAILED_CONFIG, DeploymentLoad, ReplicaReport


class Wire:
    """One connection, which the controller holds as a ControlChannel.

    Messages wait in `down` on their way from the controller, and in `up` on their way to it.
    """

    def __init__(self):
        self.down = deque()
        self.up = deque()
        self.is_closed = False

    def send(self, message):
        self.down.append(message)

    def close(self):
        self.is_closed = True


@dataclass
class Process:
    """A replica on a fake worker."""

    start: messages.StartReplica
    report: ReplicaReport
    has_served: bool = False
    commands: deque = field(default_factory=deque)

    def fate(self):
        """Its code and its user_config. Either can make it raise or hang as it starts."""
        return self.start.spec.source.args["code"], str(self.start.config.user_config)


class Peer:
    """Something that connects to the controller. While it is cut off, no message passes."""

    wire = None
    is_cut_off = False

    def send(self, message):
        if self.wire:
            self.wire.up.append(message)


class Worker(Peer):
    _incarnations = itertools.count()

    def __init__(self, name, resources):
        self.name = name
        self.resources = resources
        self.incarnation = str(next(self._incarnations))
        self.processes = {}
        self.is_leaving = False
        self.has_ended = False

    def send_hello(self):
        hello = messages.NodeHello(
            node_id=self.name,
            incarnation=self.incarnation,
            resources=self.resources,
            is_leaving=self.is_leaving,
            replicas=[process.report for process in self.processes.values()],
        )
        self.send(hello)

    def report(self):
        if self.wire and not self.wire.up and self.name != "head":
            self.send(messages.Heartbeat())

    def handle_message(self, command):
        process = self.processes.get(getattr(command, "replica_id", None))
        match command:
            case messages.StartReplica() if not process:
                report = ReplicaReport(replica_id=command.replica_id, state="starting")
                self.processes[command.replica_id] = Process(command, report)
                self.send(report)
                self._check_room()
            case messages.StopReplica() if process:
                process.commands.append(command)
                if process.report.state != "unhealthy":
                    self.update(process, state="stopping")
            case messages.ConfigureReplica() | messages.ResumeReplica() if process:
                process.commands.append(command)
            case messages.Shutdown():
                assert not any(
                    process.report.state == "ready" for process in self.processes.values()
                )
                self.has_ended = True

    def advance(self, process):
        """The process does the next thing that it has to do, if there is one."""
        state = process.report.state
        commands = process.commands
        if state == "starting":
            if any(part.startswith("raises") for part in process.fate()):
                self.end(process, "ValueError: no weights")
            elif not any(part.startswith("hangs") for part in process.fate()):
                process.has_served = True
                self.update(process, state="ready", config_id=process.start.config_id)
        elif state == "stopping" and process.has_served and self._take_resume(commands):
            self.update(process, state="ready")
        elif state != "ready":
            self.end(process, "The process exited with code 0.")
        elif commands and isinstance(commands[0], messages.ConfigureReplica):
            self._reconfigure(process, commands[0])
        elif commands and isinstance(commands.popleft(), messages.StopReplica):
            self.end(process, "The process exited with code 0.")

    @staticmethod
    def _take_resume(commands):
        """Consume the first ResumeReplica, if there is one, and the stops that it takes back."""
        resumes = [command for command in commands if isinstance(command, messages.ResumeReplica)]
        if resumes:
            earlier = list(commands)[: commands.index(resumes[0]) + 1]
            for command in earlier:
                if not isinstance(command, messages.ConfigureReplica):
                    commands.remove(command)
        return bool(resumes)

    def _reconfigure(self, process, command):
        config = command.config
        is_called = user_config_hash(command.config_id) != user_config_hash(
            process.report.config_id
        )
        if is_called and config.user_config == "hangs":
            return
        process.commands.popleft()
        error = "ValueError: bad setting" if is_called and config.user_config == "raises" else ""
        config_id = FAILED_CONFIG if error else command.config_id
        process.report = process.report.model_copy(update={"config_id": config_id})
        self.send(process.report.model_copy(update={"state": "configured", "error": error}))

    def update(self, process, **changes):
        process.report = process.report.model_copy(update=changes)
        self.send(process.report)

    def end(self, process, error):
        del self.processes[process.report.replica_id]
        self.update(process, state="exited", error=error)

    def _check_room(self):
        """The controller never starts more here than fits, in total or on one GPU."""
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
        self.routes = {}
        self.fresh = set()
        """The deployments whose route arrived on the present connection."""
        self.in_flight = {}
        self.awaited_s = {}
        """By replica id, the age of a call there. Reported for the deployments in `in_flight`."""
        self.acked = 0
        self.caught_up_at = 0

    def send_hello(self):
        self.acked = 0
        self.fresh = set()
        self.send(messages.RouterHello(node_id="head", is_proxy=True, reads_route_changes=True))
        for key in self.keys:
            self.send(messages.Subscribe(key=key))

    def report(self):
        loads = [
            DeploymentLoad(key=key, area=count, peak=count, queued=count, awaited_s=self.awaited_s)
            for key, count in self.in_flight.items()
            if count
        ]
        self.send(messages.RouterReport(acked=self.acked, span_s=1, loads=loads))

    def handle_message(self, message):
        if isinstance(message, messages.RouteChange):
            assert message.route.key in self.fresh, "a change came before its route"
            message = message.apply_to(self.routes[message.route.key])
        if isinstance(message, messages.Route):
            self.routes[message.key] = message
            self.fresh.add(message.key)
        self.acked = message.seq
        self.report()

    def members(self, key):
        """The ids of the replicas in a deployment's route."""
        if key not in self.routes:
            return []
        return [endpoint.replica_id for endpoint in self.routes[key].replicas]
