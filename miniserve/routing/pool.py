"""The choice of a replica, at a cost that does not grow with their number.

A set of replicas is an integer with one bit for each, the oldest highest. So "has room, holds the
model, and has three in flight" is two ANDs, and the oldest of those is the top bit.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, TypeVar

# Clients choose model ids, and a replica that loads none never corrects the router's guesses.
MAX_GUESSES = 16


class Member:
    """What the pool knows of a replica."""

    def __init__(self, is_local: bool) -> None:
        self.is_local = is_local
        self.in_flight = 0
        self.is_open = False
        """Connected, and not waiting for an offer."""
        self.models: Sequence[str] = ()
        """Those that it has announced, then those that it has been asked for since."""
        self.announced = 0
        self.bit = 0
        """Zero while it is not in the pool."""


M = TypeVar("M", bound=Member)


class Pool(Generic[M]):
    def __init__(self) -> None:
        self.members: Sequence[M] = ()
        self.limit = 1
        self.room = 0
        self._local = 0
        self._by_model: defaultdict[str, int] = defaultdict(int)
        self._by_load: defaultdict[int, int] = defaultdict(int)
        self._lowest = 0
        """No member has fewer in flight."""

    def reset(self, oldest_first: Sequence[M], limit: int) -> None:
        for member in self.members:
            member.bit = 0
        self.members, self.limit = oldest_first, limit
        self.room = self._local = self._lowest = 0
        self._by_load.clear()
        self._by_model.clear()
        for index, member in enumerate(reversed(oldest_first)):
            member.bit = 1 << index
            self._by_load[member.in_flight] |= member.bit
            self._local |= member.bit if member.is_local else 0
            self.set_open(member, member.is_open)
            self._index(member, member.models)

    def choose(self, model: str) -> M:
        """The replica for the next call. Only while there is `room`."""
        choices = self.room
        if model:
            choices = choices & self._by_model.get(model, 0) or self._with_fewest_models()
        choices = choices & self._local or choices
        if choices.bit_count() > 1:
            by_load = self._by_load
            while not by_load[self._lowest]:
                self._lowest += 1
            load = self._lowest
            while not (least_busy := by_load[load] & choices):
                load += 1
            choices = least_busy
        member = self.members[-choices.bit_length()]
        if model and not self._by_model.get(model, 0) & member.bit:
            # It is about to load the model, so the calls behind this one should follow it there.
            guesses = [*member.models[member.announced :], model][-MAX_GUESSES:]
            self._index(member, [*member.models[: member.announced], *guesses])
        return member

    def count(self, member: M, change: int) -> None:
        before = member.in_flight
        after = member.in_flight = before + change
        if bit := member.bit:
            self._by_load[before] ^= bit
            self._by_load[after] |= bit
            if after < self._lowest:
                self._lowest = after
            if after >= self.limit:
                self.room &= ~bit
            elif member.is_open:
                self.room |= bit

    def set_open(self, member: M, is_open: bool) -> None:
        member.is_open = is_open
        self.room &= ~member.bit
        if is_open and member.in_flight < self.limit:
            self.room |= member.bit

    def set_models(self, member: M, models: Sequence[str]) -> None:
        member.announced = len(models)
        self._index(member, models)

    def _index(self, member: M, models: Sequence[str]) -> None:
        for model in member.models:
            self._by_model[model] &= ~member.bit
            if not self._by_model[model]:
                del self._by_model[model]
        member.models = models
        for model in models:
            self._by_model[model] |= member.bit

    def _with_fewest_models(self) -> int:
        # Ties go to the oldest, so without this a quiet deployment would load every model there.
        free = [member for member in self.members if member.bit & self.room]
        fewest = min(len(member.models) for member in free)
        return sum(member.bit for member in free if len(member.models) == fewest)
