"""Finding the replicas that fail or are slow while their siblings are not, and avoiding them.

Each router does this by itself, so it is quick and needs no controller. A replica is in one of
three conditions, and `policy/outliers.py` decides each change:

    trusted   It gets every call that the pool chooses it for. An error, or a check of its speed
              being due, makes it a suspect.
    suspect   Each call that the pool chooses it for is drawn: it goes to the suspect or to a
              sibling. The comparison ends with the suspect trusted again, or ejected.
    ejected   It gets no calls but probes. It is trusted again after enough good ones, or when
              more than half of its version would otherwise be ejected.

A suspect still gets the calls that no sibling has room for, so a comparison costs no capacity.
But one that keeps failing would then use up the queue, and leave nothing to draw. So after each
such call it is held back, until a sibling has room or the router's next tick.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from random import Random
from typing import Generic, TypeVar

from miniserve.policy.outliers import (
    ERROR_STREAK,
    ERRORS,
    MIN_SLOW_S,
    SLOW,
    Comparison,
    Draw,
    Probation,
    RiskBudget,
    Screening,
    Verdict,
    max_ejected,
)
from miniserve.routing.call import CLIENT_LEFT, Call
from miniserve.routing.pool import Candidate, Pool
from miniserve.wire.frames import COUNT_OTHERS

# A call whose caller gave up would have taken longer, and counts as this many times its time. Just
# under SLOWDOWN, so that a call is slow if it lasts nearly as long as one that was given up.
_GIVEN_UP_FACTOR = 2.5
# A probe is good if it takes at most this many times as long as a sibling takes at present.
_PROBE_SLOWDOWN = 2


class Member(Candidate):
    """What the detector knows of one replica."""

    def __init__(self, replica_id: str, is_local: bool) -> None:
        super().__init__(is_local)
        self.replica_id = replica_id
        self.version = ""
        self.is_reachable = True
        """False from the loss of its link until the next one opens."""
        self.screening = Screening()
        self.screened_at = -math.inf


M = TypeVar("M", bound=Member)


class OutlierDetector(Generic[M]):
    """Watches one pool's calls end, and overrides its choice for suspects and probes."""

    def __init__(
        self, pool: Pool[M], on_change: Callable[[], None], random: Random | None = None
    ) -> None:
        """`on_change` is called when a replica is ejected or returns."""
        self.is_active = False
        """True if some replica has a sibling. Otherwise `on_call_ended` can be skipped."""
        self.ejected: dict[M, Probation] = {}
        self._pool = pool
        self._on_change = on_change
        # Not the module's own generator, which user code in the same process may seed.
        self._random = random or Random()
        self._by_version: dict[str, int] = {}
        """The set of replicas of each version, as in the pool."""
        self._comparisons: dict[M, Comparison] = {}
        self._suspects = 0
        """The keys of `_comparisons`, as a set of the pool."""
        self._ejected_set = 0
        """The keys of `ejected`, in the same way."""
        self._held_back: list[M] = []
        self._budgets = {ERRORS: RiskBudget(), SLOW: RiskBudget()}
        self._next_probe_at = math.inf

    def on_pool_reset(self) -> None:
        """Follow the pool's new candidates, and forget those that have left."""
        by_version: defaultdict[str, int] = defaultdict(int)
        for replica in self._pool.candidates:
            by_version[replica.version] |= replica.bit
        self._by_version = by_version
        self.is_active = len(by_version) < len(self._pool.candidates)
        self.release_held_back()
        self._index_ejected()
        self.enforce_limit()
        self._comparisons = {
            replica: comparison
            for replica, comparison in self._comparisons.items()
            if replica.bit and self._siblings(replica)
        }
        self._suspects = sum(replica.bit for replica in self._comparisons)

    def release_held_back(self) -> bool:
        """Let the pool choose the suspects that were held back. True if there were any."""
        were_any = bool(self._held_back)
        while self._held_back:
            self._pool.set_held_back(self._held_back.pop(), False)
        return were_any

    def enforce_limit(self) -> None:
        """Return replicas to routing, the last ejected first, until at most half are ejected."""
        for replica in reversed(list(self.ejected)):
            if not replica.bit or self._spare_ejections(replica.version) < 0:
                self._readmit(replica)

    # Choosing.

    def choose(self, call: Call, now: float) -> M:
        """Return the replica for the call. The pool's `with_room` must not be empty."""
        if self._held_back and self._pool.with_room & ~self._suspects:
            self.release_held_back()
        replica = self._pool.choose(call.model_id, 0, call.session_key)
        if now >= self._next_probe_at:
            probed = self._probe(call, replica.version, now)
            if probed is not None:
                return probed
        if replica.bit & self._suspects:
            return self._draw(call, replica, now)
        return replica

    def _draw(self, call: Call, suspect: M, now: float) -> M:
        comparison = self._comparisons[suspect]
        keeps_failing = suspect.screening.error_streak >= ERROR_STREAK
        # A sibling lacks the call's model or session, which only repeated errors justify.
        if call.has_affinity and not keeps_failing:
            return suspect
        siblings = self._siblings_with_room(suspect, comparison.cause)
        if not siblings:
            if keeps_failing and self._siblings(suspect) & ~self._suspects:
                self._held_back.append(suspect)
                self._pool.set_held_back(suspect, True)
            return suspect
        sibling = self._pool.choose("", siblings)
        # A busier suspect is at a disadvantage, so this call would prove nothing.
        if suspect.in_flight <= sibling.in_flight:
            share = comparison.share(now)
            if self._random.random() < share:
                _mark(call, Draw(comparison, suspect.replica_id, share), suspect)
                return suspect
            call.draw = Draw(comparison, suspect.replica_id, share)
        return self._pool.choose(call.model_id, siblings, call.session_key)

    def _siblings(self, replica: M) -> int:
        """The set of the other replicas of its version, without those that are ejected."""
        return self._by_version[replica.version] & ~(replica.bit | self._ejected_set)

    def _siblings_with_room(self, replica: M, cause: str) -> int:
        """The set of replicas that can take a call of its comparison."""
        pool = self._pool
        siblings = self._siblings(replica)
        if cause == ERRORS:
            trusted = siblings & ~self._suspects
            return pool.with_room & (trusted or siblings)
        if not replica.is_local:
            siblings &= ~pool.local  # The network alone would make the replica slower.
        siblings &= pool.with_room
        # The next oldest may be as slow. So successive checks pass over more of the older half.
        passed_over = (replica.screening.speed_checks - 1) % max_ejected(len(pool.candidates))
        newer = (replica.bit - 1) >> passed_over
        if passed_over and siblings & newer:
            return siblings & newer
        return siblings

    def _probe(self, call: Call, version: str, now: float) -> M | None:
        """Return an ejected replica that is due a probe and can take this call, if there is one."""
        for replica, probation in self.ejected.items():
            if now < probation.probe_at or replica.version != version:
                continue
            if call.has_affinity and probation.comparison.cause == SLOW:
                continue
            if replica.is_open and replica.in_flight < self._pool.limit:
                probation.on_probe_sent(now)
                self._index_ejected()
                _mark(call, Draw(probation.comparison, replica.replica_id, share=1), replica)
                return replica
        return None

    # Results.

    def on_call_ended(self, replica: M, call: Call, answered_at: float, now: float) -> None:
        """Learn from a call that has ended. A stream's `answered_at` is that of its first piece."""
        screening = replica.screening
        if not screening.calls:
            screening.first_call_at = call.sent_at
        screening.calls += 1
        service_s = answered_at - call.sent_at
        screening.busy_s += service_s
        is_ordinary = 200 <= call.status < 400 and not call.model_id
        if is_ordinary:
            screening.times.append(service_s)
            if service_s < MIN_SLOW_S and call.draw is None:
                return  # Most calls of a busy router end here, which keeps them fast.
        if not replica.bit:  # It is draining.
            return

        is_error = _is_error(call, now)
        if is_error:
            screening.on_error()
        elif _is_given_up(call) and not call.model_id:
            screening.times.append(service_s * _GIVEN_UP_FACTOR)
        if call.draw is not None:
            self._count_draw(replica, call, call.draw, service_s, now)
        if replica in self.ejected:
            return
        if is_error:
            self._screen_for_errors(replica, now)
        elif call.draw is None and now - replica.screened_at >= MIN_SLOW_S:
            replica.screened_at = now
            self._screen_for_speed(replica, now)

    def _screen_for_errors(self, replica: M, now: float) -> None:
        comparison = self._comparisons.get(replica)
        if comparison is not None and comparison.cause == ERRORS:
            return
        if self._siblings(replica) and replica.screening.is_suspect_after_error(now):
            self._begin(replica, Comparison(ERRORS, self._budgets[ERRORS].risk(now), now))

    def _screen_for_speed(self, replica: M, now: float) -> None:
        screening = replica.screening
        if replica in self._comparisons or not screening.is_suspect_for_speed(now):
            return
        siblings = self._siblings_with_room(replica, SLOW)
        if not siblings:
            return
        if screening.is_colder_than(self._pool.choose("", siblings).screening, now):
            return
        slow_s = screening.begin_speed_check()
        self._begin(replica, Comparison(SLOW, self._budgets[SLOW].risk(now), now, slow_s))

    def _count_draw(self, replica: M, call: Call, draw: Draw, service_s: float, now: float) -> None:
        comparison = draw.comparison
        at_suspect = replica.replica_id == draw.suspect_id
        if at_suspect != draw.is_for_suspect:
            return  # The call was refused, and then sent elsewhere.
        if replica in self.ejected and at_suspect:
            self._count_probe(replica, call, draw, service_s, now)
            return
        is_bad = _is_bad(call, comparison.cause, service_s > comparison.slow_s, now)
        suspect = self._suspect_of(comparison)
        if is_bad is None or suspect is None:
            return
        if _is_given_up(call):
            service_s *= _GIVEN_UP_FACTOR
        comparison.add(draw, is_bad, service_s)
        verdict = comparison.verdict()
        if verdict is Verdict.OPEN:
            return
        self._end(suspect)
        if verdict is Verdict.ALIKE:
            suspect.screening.on_alike(comparison.cause, now)
            self._budgets[comparison.cause].on_alike(now)
        elif self._spare_ejections(suspect.version) > 0:
            self._eject(suspect, Probation(comparison, now))

    def _count_probe(
        self, replica: M, call: Call, draw: Draw, service_s: float, now: float
    ) -> None:
        probation = self.ejected[replica]
        comparison = probation.comparison
        if draw.share < 1:
            return  # It was sent before the ejection.
        slow_s = comparison.slow_s
        siblings = self._siblings_with_room(replica, comparison.cause)
        if siblings:
            sibling = self._pool.choose("", siblings)
            slow_s = max(slow_s, _PROBE_SLOWDOWN * sibling.screening.recent_s)
        is_bad = _is_bad(call, comparison.cause, draw.own_time_s(service_s) > slow_s, now)
        if is_bad is None:
            return
        probation.add(is_bad, now)
        if probation.is_passed:
            self._readmit(replica)
        self._index_ejected()

    # Changes of condition.

    def _begin(self, replica: M, comparison: Comparison) -> None:
        self._comparisons[replica] = comparison
        self._suspects |= replica.bit

    def _suspect_of(self, comparison: Comparison) -> M | None:
        """None if the comparison has ended."""
        for replica, current in self._comparisons.items():
            if current is comparison:
                return replica
        return None

    def _end(self, replica: M) -> None:
        del self._comparisons[replica]
        self._suspects &= ~replica.bit

    def _eject(self, replica: M, probation: Probation) -> None:
        self.ejected[replica] = probation
        self._pool.set_ejected(replica, True)
        self._index_ejected()
        self._on_change()

    def _readmit(self, replica: M) -> None:
        del self.ejected[replica]
        replica.screening.times.clear()
        self._pool.set_ejected(replica, False)
        self._index_ejected()
        self._on_change()

    def _index_ejected(self) -> None:
        """Update what is derived from `ejected`."""
        self._ejected_set = sum(replica.bit for replica in self.ejected)
        times = [probation.probe_at for probation in self.ejected.values()]
        self._next_probe_at = min(times, default=math.inf)

    def _spare_ejections(self, version: str) -> int:
        """How many more replicas of the version may be ejected. Negative if too many are."""
        reachable = [
            replica
            for replica in self._pool.candidates
            if replica.version == version and replica.is_reachable
        ]
        ejected_count = sum(replica in self.ejected for replica in reachable)
        return max_ejected(len(reachable)) - ejected_count


def _mark(call: Call, draw: Draw, suspect: Member) -> None:
    """Mark a call that goes to the suspect, and ask that replica about other routers' calls."""
    call.draw = draw
    draw.is_for_suspect = True
    draw.own_calls = suspect.in_flight + 1
    if draw.comparison.cause == SLOW:
        call.meta = {**call.meta, COUNT_OTHERS: draw.comparison.slow_s}


def _is_error(call: Call, now: float) -> bool:
    """True if the call failed, and its replica may be to blame."""
    if call.is_excused:
        return False
    if call.has_timed_out:
        return now - call.sent_at > call.sent_at - call.arrived_at
    return call.status >= 500 or call.has_hidden_error


def _is_given_up(call: Call) -> bool:
    return call.status == CLIENT_LEFT or call.has_timed_out


def _is_bad(call: Call, cause: str, is_slow: bool, now: float) -> bool | None:
    """Whether a call counts against its replica in a comparison. None if it says nothing."""
    if cause == ERRORS:
        if _is_error(call, now):
            return True
        return False if call.status < 400 else None
    if 200 <= call.status < 400:
        return is_slow
    if is_slow and _is_given_up(call):
        return True
    return None
