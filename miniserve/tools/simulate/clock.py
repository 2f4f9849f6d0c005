"""The simulated time, and the actions that are due later."""

import heapq
import itertools
import math
from collections.abc import Callable


class Clock:
    """Seconds since the first arrival. Only the simulation moves `now`."""

    def __init__(self) -> None:
        self.now = 0.0
        # A heap of the due time, a sequence number that breaks ties, and the action.
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._sequence = itertools.count()

    def call_later(self, delay_s: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (self.now + delay_s, next(self._sequence), action))

    def next_timer_at(self) -> float:
        if not self._timers:
            return math.inf
        return self._timers[0][0]

    def run_next_timer(self) -> None:
        _, _, action = heapq.heappop(self._timers)
        action()
