"""The slowest recent requests to one deployment, as its routers have reported them."""

from collections.abc import Iterator
from typing import NamedTuple

from miniserve.wire.messages import SlowRequest, TimedStep

KEPT_S = 900
_PERIOD_S = 30
"""Each period keeps its own slowest, so that an old spike does not hide what is slow now."""
_KEPT_IN_A_PERIOD = 10


class EndedRequest(NamedTuple):
    time: float
    request: SlowRequest


class SlowRequests:
    def __init__(self) -> None:
        self._by_period: dict[int, list[EndedRequest]] = {}

    def add(self, requests: list[SlowRequest], now: float) -> None:
        period = int(now // _PERIOD_S)
        if period not in self._by_period:
            oldest = period - KEPT_S // _PERIOD_S
            self._by_period = {key: kept for key, kept in self._by_period.items() if key >= oldest}
        kept = self._by_period.setdefault(period, [])
        kept += [EndedRequest(now, request) for request in requests]
        kept.sort(key=lambda ended: ended.request.latency_s, reverse=True)
        del kept[_KEPT_IN_A_PERIOD:]

    def since(self, moment: float) -> Iterator[EndedRequest]:
        for kept in self._by_period.values():
            yield from (ended for ended in kept if ended.time >= moment)

    def of_late(self, now: float) -> Iterator[EndedRequest]:
        """Those of the present period and the one before."""
        return self.since(now - 2 * _PERIOD_S)


def own_seconds(steps: list[TimedStep]) -> list[float]:
    """For each step, the part of its running time in which it waited for no step below it."""
    own = [step.run_s for step in steps]
    ancestors: list[int] = []
    covered_until = [step.began_s + step.wait_s for step in steps]
    for index, step in enumerate(steps):
        del ancestors[step.depth :]
        if ancestors:
            # Siblings are in the order in which they began, and may overlap.
            parent = ancestors[-1]
            ended_s = step.began_s + step.wait_s + step.run_s
            own[parent] -= max(0, ended_s - max(step.began_s, covered_until[parent]))
            covered_until[parent] = max(covered_until[parent], ended_s)
        ancestors.append(index)
    return [max(0, seconds) for seconds in own]
