"""How many replicas to start and stop now, on the way to a count and a version."""

import math
from decimal import Decimal
from typing import NamedTuple


class Census(NamedTuple):
    """A deployment's replicas, by what they can do."""

    old: int = 0
    """Serving, but to be replaced."""
    ready: int = 0
    """Serving the wanted version."""
    starting: int = 0
    unplaced: int = 0
    draining: int = 0


class Moves(NamedTuple):
    start: int = 0
    stop_old: int = 0
    stop_new: int = 0
    """In stop order, so those that serve nothing yet go first."""


def step_size(target: int, percentage: float) -> int:
    """How many replicas one step of a rolling update replaces."""
    # Through str: in binary floats, 0.29 * 100 floors to 28.
    return max(1, int(Decimal(str(percentage)) * target))


def surge_size(target: int, step: int, max_surge_percent: int | None) -> int:
    """How many replicas beyond the target an update may run. Zero means stop-first."""
    return step if max_surge_percent is None else math.ceil(max_surge_percent * target / 100)


def start_first(target: int, census: Census, surge: int) -> Moves:
    """An old replica stops only when a new one has taken its place."""
    stop_old = min(census.old, max(0, census.old + census.ready - target))
    # Capacity that nobody provides now is outside the step: scaling does not wait for an update.
    missing = max(0, target - (census.old - stop_old) - census.ready)
    return _toward(min(target, census.ready + missing + surge), census, stop_old)


def stop_first(target: int, census: Census, floor: int) -> Moves:
    """Old replicas make room for their successors, but `floor` replicas always serve."""
    stop_old = min(census.old, max(0, census.old + census.ready - max(0, floor)))
    wanted = target - (census.old - stop_old)
    moves = _toward(wanted, census, stop_old)
    # A draining replica still holds what its successor needs.
    return moves._replace(start=max(0, moves.start - stop_old - census.draining))


def _toward(wanted: int, census: Census, stop_old: int) -> Moves:
    gap = wanted - census.ready - census.starting - census.unplaced
    return Moves(start=max(0, gap), stop_old=stop_old, stop_new=max(0, -gap))


def replicas_for_backlog(in_flight: int, slots: int, target: int, max_replicas: int) -> int:
    """Replicas beyond the target that a queue already calls for. Nodes are launched for them."""
    return max(0, min(math.ceil(in_flight / slots), max_replicas) - target)


def retry_delay(failures: int) -> float:
    """Seconds before the next start of something that has failed so many times in a row."""
    return 0.0 if failures <= 1 else min(10.0, 0.1 * 2.0 ** min(failures - 2, 10))
