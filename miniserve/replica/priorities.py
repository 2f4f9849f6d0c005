"""Sharing a replica's slots among priorities. `policy/priority.py` has the rules.

A replica makes its `SlotPriorities` when it first meets a priority other than normal.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from time import monotonic

from miniserve.config.priority import NORMAL
from miniserve.policy.priority import Headroom, Turns

# While free slots are kept for a higher priority, this often it is checked whether they must be.
_RECHECK_INTERVAL_S = 0.25


class SlotPriorities:
    """The `Precedence` of a SlotAllocator.

    `running` normal calls have already begun. `offer_free_slots` is called when slots that were
    kept free may have become available.
    """

    def __init__(self, running: int, offer_free_slots: Callable[[], None]) -> None:
        self.headroom = Headroom()
        self._running = Counter({NORMAL: running})
        self._turns = Turns()
        self._offer_free_slots = offer_free_slots
        self._is_recheck_scheduled = False

    def on_start(self, priority: int) -> None:
        self._running[priority] += 1
        self.headroom.record_start(priority, monotonic())

    def on_end(self, priority: int, duration_s: float, now: float) -> None:
        self._running[priority] -= 1
        self.headroom.record_end(priority, duration_s, now)

    def may_take_slot(self, priority: int, reserved: Sequence[int], limit: int) -> bool:
        held = sum(count for other, count in self._running.items() if other <= priority)
        held += sum(other <= priority for other in reserved)
        if held < self.headroom.slots_for(priority, limit, monotonic()):
            return True
        if not self._is_recheck_scheduled:
            self._is_recheck_scheduled = True
            asyncio.get_running_loop().call_later(_RECHECK_INTERVAL_S, self._recheck)
        return False

    def choose(self, waiting: Collection[int]) -> int:
        return self._turns.choose(waiting, lambda: list(self._running.elements()))

    def _recheck(self) -> None:
        self._is_recheck_scheduled = False
        self._offer_free_slots()
