"""Builds a replica count together with its reason, so that the two always agree.

A reason begins with the arithmetic of slots. Each rule that then changes the count adds a clause,
and the last number of every clause is the count at that point:

    6 requests/s × 0.5 s = 3.0 busy slots + 2.1 spare = 5.1, 5 a replica, so 2; min_replicas is 3
"""

import math
from typing import NamedTuple

from miniserve.policy.autoscaling.signals import Moment

# A shorter idle time is only a gap between requests, so the reason does not give its length.
_MIN_REPORTED_IDLE_S = 1
_MAX_DECIMALS = 9


def format_amount(amount: float, per_replica: float, replicas: int) -> str:
    """Write an amount with the fewest decimals with which it still calls for `replicas`.

    At 5 a replica, 5.04 calls for 2 replicas. It must not be written as 5.0, which calls for 1.
    """
    for decimals in range(1, _MAX_DECIMALS):
        text = f"{amount:.{decimals}f}"
        if math.ceil(round(float(text) / per_replica, _MAX_DECIMALS)) == replicas:
            break
    return text


class SlotNeed(NamedTuple):
    """The slots that are needed, and the load from which that follows."""

    rate: float
    service_s: float
    slots: float
    is_for_queue: bool
    """True if the slots beyond the load are there to clear a queue."""


class Reasoning:
    """A count in the making."""

    def __init__(self, moment: Moment, slot_need: SlotNeed) -> None:
        self._moment = moment
        self._slot_need = slot_need
        self._clauses: list[str] = []
        self._is_last_clause_a_raise = False
        # Rounded, so that float error never adds a replica.
        self.need = round(slot_need.slots / moment.capacity.slots, 6)
        """The replicas, not yet rounded up."""
        self._first_count = self.count

    @property
    def count(self) -> int:
        return math.ceil(self.need)

    def raise_to(self, need: float, clause: str) -> None:
        """Apply a lower limit. It replaces the clause of a lower limit that came just before."""
        if need <= self.count:
            self.need = max(self.need, need)
            return
        if self._is_last_clause_a_raise:
            self._clauses.pop()
        self.set(need, clause)
        self._is_last_clause_a_raise = True

    def cap(self, replicas: int, clause: str) -> None:
        """Apply an upper limit."""
        if replicas < self.count:
            self.set(replicas, f"{self.count} wanted, but {clause}")

    def set(self, need: float, clause: str) -> None:
        self.need = need
        self._clauses.append(clause)
        self._is_last_clause_a_raise = False

    def describe(self) -> str:
        return "; ".join([self._describe_slots(), *self._clauses])

    def _describe_slots(self) -> str:
        sample = self._moment.sample
        idle_s = self._moment.idle_s
        rate, service_s, slots, is_for_queue = self._slot_need
        if idle_s is not None and idle_s >= _MIN_REPORTED_IDLE_S:
            return f"0 in flight for {idle_s:.0f} s"
        if idle_s is not None:
            return "0 in flight"
        if not service_s:
            text = f"{sample.demand} in flight, of a length not yet known"
            return f"{text}, so {self._first_count}" if self._first_count else text

        per_replica = self._moment.capacity.slots
        total = format_amount(slots, per_replica, self._first_count)
        busy = round(rate * service_s, 1)
        extra = round(float(total) - busy, _MAX_DECIMALS)
        text = f"{_format_rate(rate)} requests/s × {service_s:.3g} s = {busy:.1f} busy slots"
        if extra < 0:
            text += f", but the requests in flight need only {total}"
        elif is_for_queue:
            text += f" + {extra} for {sample.queued} queued = {total}"
        else:
            text += f" + {extra} spare = {total}"
        return f"{text}, {per_replica} a replica, so {self._first_count}"


def _format_rate(rate: float) -> str:
    if rate < 10:
        return f"{rate:.3g}"
    return f"{rate:.1f}"
