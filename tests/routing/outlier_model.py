"""The real pool and outlier detector among modelled replicas, on a simulated clock."""

import heapq
import itertools
from collections import deque
from dataclasses import dataclass
from random import Random

from miniserve.policy.autoscaling.signals import TICK_S
from miniserve.routing.outliers import Member, OutlierDetector
from miniserve.routing.pool import Pool


@dataclass
class ModelCall:
    """The fields of `Call` that the detector uses, and what the model records."""

    arrived_at: float
    length_s: float
    """How long a healthy replica takes for it."""
    status: int = 200
    model_id: str = ""
    then: object = None
    """Called when it has ended."""
    sent_at: float = 0
    replica: int = -1
    is_excused = False
    has_hidden_error = False
    session_key = 0
    draw = None
    meta = {}

    @property
    def has_affinity(self):
        return bool(self.model_id)

    @property
    def has_timed_out(self):
        return self.status == 408


def healthy(call, model):
    return call.length_s


def failing(fraction=1.0, status=500, after_s=0.001):
    def behave(call, model):
        if model.random.random() < fraction:
            call.status = status
            return after_s
        return call.length_s

    return behave


def slower(times):
    return lambda call, model: call.length_s * times


class Model:
    """One router. `behaviours[i](call, model)` is the time that replica i takes for a call."""

    def __init__(self, replicas=4, seed=0, limit=5, versions=None, remote=()):
        self.now = 0.0
        self.random = Random(seed)
        self.behaviours = [healthy] * replicas
        self.members = [Member(str(index), index not in remote) for index in range(replicas)]
        for member, version in zip(self.members, versions or "a" * replicas, strict=True):
            member.is_open = True
            member.version = version
        self.pool = Pool()
        self.detector = OutlierDetector(self.pool, self._on_change, Random(seed + 1))
        self.changes = []
        """The time of each ejection or return, and the replicas that were ejected after it."""
        self.sent = []
        self._queued = deque()
        self._events = []
        self._order = itertools.count()
        self.route(self.members, limit)
        self._tick()

    @property
    def ejected(self):
        return {int(member.replica_id) for member in self.detector.ejected}

    def route(self, members, limit=5):
        self.pool.reset(members, limit)
        self.detector.on_pool_reset()

    def at(self, moment, action):
        heapq.heappush(self._events, (moment, next(self._order), action))

    def submit(self, length_s, **fields):
        self._queued.append(ModelCall(self.now, length_s, **fields))

    def open_loop(self, rate, lengths, **fields):
        """Poisson arrivals. `lengths(random)` is a call's length."""

        def arrive():
            self.submit(lengths(self.random), **fields)
            self.at(self.now + self.random.expovariate(rate), arrive)

        self.at(self.now, arrive)

    def closed_loop(self, lengths, clients=1):
        def send():
            self.submit(lengths(self.random), then=send)

        for _ in range(clients):
            self.at(self.now, send)

    def run(self, seconds):
        """Returns the calls that were sent in this time."""
        until = self.now + seconds
        already_sent = len(self.sent)
        while self._events and self._events[0][0] <= until:
            self.now, _, action = heapq.heappop(self._events)
            action()
            while self._queued and self.pool.with_room:
                self._send(self._queued.popleft())
        self.now = until
        return self.sent[already_sent:]

    def _tick(self):
        self.detector.release_held_back()
        self.at(self.now + TICK_S, self._tick)

    def _send(self, call):
        member = self.detector.choose(call, self.now)
        call.sent_at = self.now
        call.replica = int(member.replica_id)
        self.sent.append(call)
        self.pool.add_in_flight(member, 1)
        service_s = self.behaviours[call.replica](call, self)
        self.at(self.now + service_s, lambda: self._end(call, member))

    def _end(self, call, member):
        if self.detector.is_active:
            self.detector.on_call_ended(member, call, self.now, self.now)
        self.pool.add_in_flight(member, -1)
        if call.then:
            call.then()

    def _on_change(self):
        self.changes.append((self.now, self.ejected))


def constant(length_s):
    return lambda random: length_s


UNEVEN_LENGTHS = {
    "uniform": lambda random: random.uniform(0.001, 0.4),
    "exponential": lambda random: random.expovariate(10),
    "lognormal": lambda random: 0.05 * random.lognormvariate(0, 1.5),
    "pareto": lambda random: min(60, 0.02 * random.paretovariate(1.1)),
    "half long": lambda random: random.choice([0.01, 0.5]),
    "a few very long": lambda random: random.choices([0.02, 3], [19, 1])[0],
    "a few very short": lambda random: random.choices([0.002, 0.3], [1, 4])[0],
}
