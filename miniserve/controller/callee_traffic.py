"""The calls that one deployment's replicas make to other deployments."""

from collections import Counter
from typing import NamedTuple

from miniserve.controller.routers import SILENCE_S, ConnectedRouter
from miniserve.policy.autoscaling.signals import CalleeLoad


class _Report(NamedTuple):
    load: CalleeLoad
    received_at: float


class CalleeTraffic:
    """Sums up the reports of the routers in those replicas."""

    def __init__(self) -> None:
        self._latest: dict[tuple[ConnectedRouter, str], _Report] = {}
        """By router and callee. The latest report comes last."""
        self._ended: Counter[str] = Counter()

    def add(self, router: ConnectedRouter, callee: str, load: CalleeLoad, now: float) -> None:
        self._latest.pop((router, callee), None)
        self._latest[router, callee] = _Report(load, now)
        self._ended[callee] += load.ended

    def sample(self, now: float) -> dict[str, CalleeLoad]:
        """By callee: the calls in flight now, and those that ended since the last sample."""
        loads: dict[str, CalleeLoad] = {}
        for (router, callee), (load, received_at) in list(self._latest.items()):
            is_stale = now - received_at > SILENCE_S
            if is_stale or not load.in_flight:
                del self._latest[router, callee]
            if not is_stale:
                in_flight = load.in_flight + loads.get(callee, CalleeLoad()).in_flight
                ended = self._ended[callee]
                loads[callee] = load._replace(in_flight=in_flight, ended=ended)
        self._ended.clear()
        return loads
