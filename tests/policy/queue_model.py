"""Clients and slots around a real WaitingLine, in simulated time."""

import heapq
import itertools
import random
from dataclasses import dataclass

from miniserve.config.priority import NORMAL
from miniserve.policy.waiting_line import WaitingLine

POLL_S = 0.025


@dataclass(eq=False)
class Request:
    arrived_at: float
    service_s: float
    patience_s: float = float("inf")
    priority: int = NORMAL
    origin: str = ""
    id: int = 0
    is_patient: bool = False
    sent_at: float | None = None
    outcome: str = ""
    """`answered`, `shed` or `left`."""
    ended_at: float = 0


def arrivals(rate, seconds, service_s, patience_s=float("inf"), start=0, seed=None, **fields):
    """Evenly spaced, or random with a seed. Either time may be a function of a Random."""
    rng = random.Random(seed or 0)
    requests = []
    at = start
    while at < start + seconds:
        times = [each(rng) if callable(each) else each for each in (service_s, patience_s)]
        requests.append(Request(at, *times, **fields))
        at += 1 / rate if seed is None else rng.expovariate(rate)
    return requests


def count(requests, outcome):
    return sum(request.outcome == outcome for request in requests)


class Model:
    """With `is_cancellable`, a client that leaves frees its slot, as with `async def`."""

    def __init__(self, slots, is_cancellable=True, max_wait_s=None, max_queued=None, ready_at=0):
        self.slots = 0
        self.is_cancellable = is_cancellable
        self.max_queued = max_queued
        self.running = []
        self.line = WaitingLine(lambda: [request.priority for request in self.running])
        self.line.configure(0, max_wait_s)
        self.now = 0
        self.events = []
        self.order = itertools.count()
        self.at(ready_at, self.set_slots, slots, max_wait_s)

    def at(self, when, action, *arguments):
        heapq.heappush(self.events, (when, next(self.order), action, arguments))

    def run(self, requests):
        requests = sorted(requests, key=lambda request: request.arrived_at)
        for number, request in enumerate(requests, 1):
            request.id = number
            self.at(request.arrived_at, self.arrive, request)
        self.at(0, self.poll)
        while self.events:
            self.now, _, action, arguments = heapq.heappop(self.events)
            action(*arguments)
            self.dispatch()
        assert self.line.count == 0 and not self.line.calls()
        return requests

    def set_slots(self, slots, max_wait_s):
        self.slots = slots
        self.line.configure(slots, max_wait_s)

    def poll(self):
        if self.events:
            self.at(self.now + POLL_S, self.poll)

    def arrive(self, request):
        if request.patience_s != float("inf"):
            self.at(self.now + request.patience_s, self.leave, request)
        if len(self.running) < self.slots and not self.line.count:
            self.send(request)
            return
        if self.line.has_limit and self.line.refuse_on_arrival(request.priority, self.now):
            self.end(request, "shed")
            return
        if self.line.count == self.max_queued:
            displaced = self.line.displace(request.priority, self.now)
            self.end(displaced or request, "shed")
        if not request.outcome:
            self.line.add(request)

    def dispatch(self):
        while self.line.has_limit:
            overdue = self.line.pop_overdue(self.now)
            if overdue is None:
                break
            self.end(overdue[0], "shed")
        while self.line.count and len(self.running) < self.slots:
            self.send(self.line.pop(self.now))

    def send(self, request):
        assert not request.outcome and request.sent_at is None
        request.sent_at = self.now
        self.running.append(request)
        self.at(self.now + request.service_s, self.finish, request)

    def finish(self, request):
        if request in self.running:
            self.running.remove(request)
        if not request.outcome:
            self.end(request, "answered")
            if self.line.count or self.line.has_limit:
                self.line.record_answer(request.priority, request.service_s, self.now)

    def leave(self, request):
        if request.outcome:
            return
        self.end(request, "left")
        self.line.record_give_up(request, request.origin or request.id, request.sent_at, self.now)
        if request.sent_at is None:
            self.line.remove(request)
        elif self.is_cancellable:
            self.running.remove(request)

    def end(self, request, outcome):
        assert not request.outcome
        request.outcome = outcome
        request.ended_at = self.now
