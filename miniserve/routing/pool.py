"""Choosing the replica for a call, at a cost that does not grow with the number of replicas.

Among the replicas that have room, the preferences are, in order: one that has the call's model,
one on this node, the fewest calls in flight, and the oldest. The newest replica therefore becomes
idle first, and a scale-down stops the newest replica of a node. For a call with a session, the
session's own order of the replicas takes the place of the last three: see `policy/affinity.py`.
Only that order costs a step for each replica.

A set of replicas is an integer with one bit for each, the oldest highest. So "has room, holds the
model, and has three in flight" is two ANDs, and the oldest of those is the top bit.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Generic, TypeVar

from miniserve.policy import affinity

_MAX_REMEMBERED_SESSIONS = 4096

MAX_GUESSES = 16
"""How many unconfirmed models are remembered for a replica.

Clients choose model ids, and a replica that loads none never corrects the router's guesses.
"""


class Candidate:
    """What the pool knows of one replica. Only the pool changes these fields."""

    def __init__(self, is_local: bool) -> None:
        self.is_local = is_local
        self.key = 0
        """A hash of the replica's id, for sessions."""
        self.in_flight = 0
        """This router's calls at the replica."""
        self.is_open = False
        """True if the replica is connected, and calls may be sent without waiting for an offer."""
        self.is_ejected = False
        """True if the replica is an outlier, which the pool must not choose."""
        self.is_held_back = False
        """True if the pool must not choose it for a moment, because it may be an outlier."""
        self.is_choosable = False
        """True if it is open, and neither ejected nor held back."""
        self.models: Sequence[str] = ()
        """The models that the replica announced, followed by the guesses: those asked for since."""
        self.announced_count = 0
        self.bit = 0
        """The replica's bit in the pool's sets. Zero while it is not in the pool."""


C = TypeVar("C", bound=Candidate)


class Pool(Generic[C]):
    """The replicas of one deployment that may get new calls."""

    def __init__(self) -> None:
        self.candidates: Sequence[C] = ()
        """Oldest first."""
        self.limit = 1
        """The deployment's `max_ongoing_requests`."""
        self.with_room = 0
        """The set of choosable replicas that have fewer than `limit` calls from this router."""
        self.local = 0
        """The set of replicas on this node."""
        self._by_model: defaultdict[str, int] = defaultdict(int)
        self._homes: dict[int, C] = {}
        """A cache of each session's first choice."""
        self._by_in_flight = [0]
        """At index n, the set of replicas with n calls in flight."""
        self._min_in_flight = 0
        """A lower bound on every candidate's `in_flight`. The search in `choose` starts here."""

    def reset(self, oldest_first: Sequence[C], limit: int) -> None:
        """Replace the candidates, and rebuild every set."""
        for candidate in self.candidates:
            candidate.bit = 0
        self.candidates = oldest_first
        self.limit = limit
        self.with_room = 0
        self.local = 0
        self._min_in_flight = 0
        max_in_flight = max((candidate.in_flight for candidate in oldest_first), default=0)
        self._by_in_flight = [0] * (max_in_flight + 1)
        self._by_model.clear()
        self._homes.clear()
        for index, candidate in enumerate(reversed(oldest_first)):
            candidate.bit = 1 << index
            self._by_in_flight[candidate.in_flight] |= candidate.bit
            if candidate.is_local:
                self.local |= candidate.bit
            self.set_open(candidate, candidate.is_open)
            self._index_models(candidate, candidate.models)

    def choose(self, model_id: str, among: int = 0, session_key: int = 0) -> C:
        """Return the replica for the next call. `with_room` must not be empty.

        `among` limits the choice to a subset of `with_room`.
        """
        choices = among or self.with_room
        if model_id:
            choices = self._best_for_model(model_id, choices)
        if session_key:
            choices = self._best_for_session(session_key, choices).bit
        if choices & self.local:
            choices &= self.local
        if choices.bit_count() > 1:
            # Narrow to the least busy. This is inline because every request runs it.
            by_in_flight = self._by_in_flight
            while not by_in_flight[self._min_in_flight]:
                self._min_in_flight += 1
            in_flight = self._min_in_flight
            while not by_in_flight[in_flight] & choices:
                in_flight += 1
            choices &= by_in_flight[in_flight]
        oldest = self.candidates[-choices.bit_length()]
        if model_id and not self._by_model.get(model_id, 0) & oldest.bit:
            self._guess_model(oldest, model_id)
        return oldest

    def suits(self, choices: int, model_id: str, session_key: int) -> bool:
        """False if a call would rather go to some replica that is not among `choices`."""
        holders = self._by_model.get(model_id, 0)
        if holders:
            return bool(holders & choices)
        return not session_key or bool(self._home_of(session_key).bit & choices)

    def add_in_flight(self, candidate: C, change: int) -> None:
        """Count a call that was sent to the replica (+1) or has left it (-1)."""
        before = candidate.in_flight
        after = before + change
        candidate.in_flight = after
        bit = candidate.bit
        if not bit:
            return
        by_in_flight = self._by_in_flight
        if after == len(by_in_flight):
            by_in_flight.append(0)
        by_in_flight[before] ^= bit
        by_in_flight[after] |= bit
        if after < self._min_in_flight:
            self._min_in_flight = after
        if after >= self.limit:
            self.with_room &= ~bit
        elif candidate.is_choosable:
            self.with_room |= bit

    def set_open(self, candidate: C, is_open: bool) -> None:
        candidate.is_open = is_open
        candidate.is_choosable = is_open and not (candidate.is_ejected or candidate.is_held_back)
        if candidate.is_choosable and candidate.in_flight < self.limit:
            self.with_room |= candidate.bit
        else:
            self.with_room &= ~candidate.bit

    def set_ejected(self, candidate: C, is_ejected: bool) -> None:
        candidate.is_ejected = is_ejected
        self.set_open(candidate, candidate.is_open)

    def set_held_back(self, candidate: C, is_held_back: bool) -> None:
        candidate.is_held_back = is_held_back
        self.set_open(candidate, candidate.is_open)

    def set_models(self, candidate: C, model_ids: Sequence[str]) -> None:
        """Record the models that the replica announced, and drop the guesses."""
        candidate.announced_count = len(model_ids)
        self._index_models(candidate, model_ids)

    def _home_of(self, session_key: int) -> C:
        if session_key not in self._homes:
            if len(self._homes) == _MAX_REMEMBERED_SESSIONS:
                self._homes.clear()
            self._homes[session_key] = _heaviest(session_key, self.candidates)
        return self._homes[session_key]

    def _best_for_session(self, session_key: int, choices: int) -> C:
        home = self._home_of(session_key)
        if home.bit & choices:
            return home
        return _heaviest(session_key, [one for one in self.candidates if one.bit & choices])

    def _best_for_model(self, model_id: str, choices: int) -> int:
        """Those of `choices` that have the model, or else those with the fewest models."""
        holders = choices & self._by_model.get(model_id, 0)
        if holders:
            return holders
        # Ties go to the oldest, so without this a quiet deployment would load every model there.
        with_room = [candidate for candidate in self.candidates if candidate.bit & choices]
        fewest = min(len(candidate.models) for candidate in with_room)
        return sum(candidate.bit for candidate in with_room if len(candidate.models) == fewest)

    def _guess_model(self, candidate: C, model_id: str) -> None:
        """Assume that the replica loads the model, so that later calls for it go there too."""
        announced = candidate.models[: candidate.announced_count]
        guesses = [*candidate.models[candidate.announced_count :], model_id]
        self._index_models(candidate, [*announced, *guesses[-MAX_GUESSES:]])

    def _index_models(self, candidate: C, model_ids: Sequence[str]) -> None:
        """Replace the candidate's models, and keep `_by_model` in step."""
        for model_id in candidate.models:
            self._by_model[model_id] &= ~candidate.bit
            if not self._by_model[model_id]:
                del self._by_model[model_id]
        candidate.models = model_ids
        for model_id in model_ids:
            self._by_model[model_id] |= candidate.bit


def _heaviest(session_key: int, candidates: Sequence[C]) -> C:
    return max(candidates, key=lambda candidate: affinity.weight(session_key, candidate.key))
