"""Decides how many replicas to start and stop now, to reach a target count and version.

The controller counts a deployment's replicas into a `Census`, and gets `Moves` from one of two
strategies. `start_first()` runs extra replicas during an update, so that the number of serving
replicas never drops. `stop_first()` needs no extra resources, and serves with fewer meanwhile.
Neither keeps any state: the controller asks again whenever a replica changes.

Both strategies leave sick replicas out of their count, and so start successors for them.
`replace_sick()` then limits those starts, and says when the sick replicas stop.
"""

import math
from decimal import Decimal
from typing import NamedTuple

# The delay after a second failure in a row. It doubles with each further one, up to the maximum.
# Shorter delays would recover sooner, and spend more CPU on something that keeps failing.
_FIRST_RETRY_DELAY_S = 0.1
_MAX_RETRY_DELAY_S = 10.0
# Enough doublings to pass the maximum. Without a limit, the power would overflow.
_MAX_DOUBLINGS = 10


class Census(NamedTuple):
    """How many replicas a deployment has in each condition."""

    old: int = 0
    """To be replaced, and not stopping yet. This includes stand-ins that do not serve yet."""
    ready: int = 0
    """Serving, and up to date."""
    starting: int = 0
    """Placed on a node, and not yet serving."""
    unplaced: int = 0
    """Waiting for a node with enough free resources."""
    stopping: int = 0
    """Leaving or draining, and still holding their resources."""
    sick: int = 0
    """Running and up to date, but to be replaced. They are not counted in `ready`."""


class Moves(NamedTuple):
    """How many replicas to start and to stop."""

    start: int = 0
    stop_old: int = 0
    stop_new: int = 0
    """Surplus replicas of the wanted version. Those that do not serve yet are stopped first."""
    stop_sick: int = 0
    """Those that are out of service are stopped first."""


def step_size(target: int, percentage: float) -> int:
    """How many replicas one step of a rolling update replaces. `percentage` is from 0 to 1.

    The result is rounded down, but is at least one: 0.2 of 14 replicas is 2, and 0.2 of 4 is 1.
    """
    # Through str: in binary floats, 0.29 * 100 floors to 28.
    return max(1, int(Decimal(str(percentage)) * target))


def surge_size(target: int, step: int, max_surge_percent: int | None) -> int:
    """How many replicas beyond the target an update may run. Zero calls for `stop_first()`.

    The result is rounded up, so that any percentage above zero allows a replica: 1% of 10 is 1, and
    25% of 10 is 3. Without a percentage, the surge is one step.
    """
    if max_surge_percent is None:
        return step
    return math.ceil(max_surge_percent * target / 100)


def start_first(target: int, census: Census, surge: int) -> Moves:
    """Start new replicas, and stop an old one only when a new one is ready to replace it."""
    stop_old = _stoppable_old(census, keep_serving=target)
    serving = census.old - stop_old + census.ready
    # Replicas that are missing from the target do not count toward the surge, so that scaling up
    # does not have to wait for an update.
    missing = max(0, target - serving)
    wanted_new = min(target, census.ready + missing + surge)
    return _moves_toward(wanted_new, census, stop_old)


def stop_first(target: int, census: Census, floor: int) -> Moves:
    """Stop old replicas to free their resources for new ones, but keep `floor` replicas serving."""
    stop_old = _stoppable_old(census, keep_serving=max(0, floor))
    remaining_old = census.old - stop_old
    moves = _moves_toward(target - remaining_old, census, stop_old)
    # A draining replica still holds the resources that its replacement needs.
    blocked = stop_old + census.stopping
    return moves._replace(start=max(0, moves.start - blocked))


def replace_sick(
    target: int, census: Census, moves: Moves, *, out_of_service: int, surge: int, step: int
) -> Moves:
    """Add the replacement of sick replicas to the `moves` of a strategy.

    Of the sick replicas, `out_of_service` serve nothing, and are replaced all at once. The others
    are replaced `surge` at a time. With no surge, the sick replicas stop first, and those that
    still serve do so `step` at a time.
    """
    still_serving = census.sick - out_of_service
    staying = census.old - moves.stop_old + census.ready - moves.stop_new
    stop_sick = min(census.sick, max(0, staying + census.sick - target))

    room = target + surge - staying - census.starting - census.unplaced - still_serving
    if surge:
        room += max(0, stop_sick - out_of_service)
    else:
        room -= out_of_service + census.stopping
    start = min(moves.start, max(0, room))

    if not surge:
        stop_sick = max(stop_sick, out_of_service)
        is_step_over = not (start or stop_sick or census.starting or census.stopping)
        if is_step_over and not moves.stop_old:
            stop_sick = min(step, still_serving)
    return moves._replace(start=start, stop_sick=stop_sick)


def _stoppable_old(census: Census, keep_serving: int) -> int:
    """How many old replicas can stop while at least `keep_serving` replicas serve."""
    surplus = max(0, census.old + census.ready - keep_serving)
    return min(census.old, surplus)


def _moves_toward(wanted_new: int, census: Census, stop_old: int) -> Moves:
    """The moves that bring the replicas of the wanted version to `wanted_new`."""
    existing_new = census.ready + census.starting + census.unplaced
    return Moves(
        start=max(0, wanted_new - existing_new),
        stop_old=stop_old,
        stop_new=max(0, existing_new - wanted_new),
    )


def replicas_for_backlog(in_flight: int, slots: int, target: int, max_replicas: int) -> int:
    """The replicas beyond the target that would give every request in flight a slot.

    Nodes are launched for these before the autoscaler asks for them. The count is rounded up: 11
    requests at 5 slots a replica need 3 replicas, which is 1 beyond a target of 2.
    """
    needed = min(math.ceil(in_flight / slots), max_replicas)
    return max(0, needed - target)


def retry_delay(failures: int) -> float:
    """The seconds to wait before restarting a process that has failed so many times in a row.

    The first retry is immediate. The later delays are 0.1, 0.2, 0.4 and so on, up to 10.
    """
    if failures <= 1:
        return 0.0
    doublings = min(failures - 2, _MAX_DOUBLINGS)
    return min(_FIRST_RETRY_DELAY_S * 2.0**doublings, _MAX_RETRY_DELAY_S)
