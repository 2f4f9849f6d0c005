"""Which deployments give up their room to one that has none, when all cannot run at once.

An idle deployment gives up all its replicas, the one idle longest first. A busy one keeps them
until it has had a turn, which is long beside a start. So most of the time goes to serving.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

# A client that sends one request after another leaves a shorter gap than this.
_IDLE_AFTER_S = 0.5
_TURN_IN_STARTS = 5
_MIN_TURN_S = 5


class Holder(NamedTuple):
    """A deployment that may scale to zero, and has replicas."""

    replicas: int
    idle_s: float
    """Zero while it has calls."""
    ready_s: float
    """Since its oldest replica became ready."""
    startup_s: float

    @property
    def is_idle(self) -> bool:
        return self.idle_s >= _IDLE_AFTER_S

    @property
    def has_had_turn(self) -> bool:
        return self.ready_s >= max(_MIN_TURN_S, _TURN_IN_STARTS * self.startup_s)


Stops = dict[int, int]
"""How many replicas to stop, by the holder's index."""


def choose_stops(holders: Sequence[Holder], makes_room: Callable[[Stops], bool]) -> Stops:
    """The fewest stops, in the order of preference, that make room. Empty if none would."""
    willing = [index for index, one in enumerate(holders) if one.is_idle or one.has_had_turn]
    willing.sort(key=lambda index: (holders[index].idle_s, holders[index].ready_s))
    stops = {index: holders[index].replicas for index in willing}
    if not stops or not makes_room(stops):
        return {}
    # Spare as much as possible, beginning with the busiest.
    for index in willing:
        counts = [0] if holders[index].is_idle else range(stops[index])
        fewer = (count for count in counts if makes_room(stops | {index: count}))
        stops[index] = next(fewer, stops[index])
    return {index: count for index, count in stops.items() if count}
