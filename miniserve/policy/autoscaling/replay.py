"""Replays the recent traffic, to learn how many replicas are worth keeping between bursts.

A *floor* of n is this rule: once replicas have been needed, keep up to n of them. Each floor has a
model of the queue, which gets the real arrivals and the replicas that the rule would have had. The
model adds up the rule's cost and its late requests, and the floor with the best score wins.
Google's Autopilot chooses among its recommenders in the same way.

A floor keeps only what was needed earlier, and new replicas take a start-up time to serve.
So no floor helps with the first burst, and a burst that never returns only adds to a floor's cost.
A gradual rise is served in time under any floor, so it too leaves the floor at zero.

The models are updated at each tick, and no traffic is stored.
"""

import math
from dataclasses import dataclass, replace

from miniserve.policy.autoscaling.signals import Moment
from miniserve.policy.autoscaling.windows import RollingMin

# The score is log(cost) + this × the share of late requests. So making 1% of the requests punctual
# is worth about 12% more replica time.
_LATENESS_WEIGHT = 12
# A model gives every request the mean service time, so its waits are shorter than the real ones. It
# counts a request as late at this share of the allowed wait.
_LATE_WAIT_SHARE = 1 / 3
# Above 20, each floor is this much higher than the last, so that 1,000 replicas need 63 models.
_FLOOR_RATIO = 1.1


@dataclass(slots=True)
class _Model:
    """What would have happened under one floor. Both totals fade with age."""

    floor: int
    in_flight: float = 0.0
    replica_seconds: float = 0.0
    late_requests: float = 0.0


class Replay:
    """Keeps the score of each floor."""

    def __init__(self, target_wait_s: float) -> None:
        self._late_s = _LATE_WAIT_SHARE * target_wait_s
        self._models = [_Model(floor=0)]
        self._requests = 0.0
        # The replicas that are ready are those that have been wanted for a whole start-up time.
        self._ready_without_floor = RollingMin()
        self._ready_under_any_floor = RollingMin()

    def observe(
        self,
        moment: Moment,
        *,
        fewest: int,
        most: int,
        startup_s: float,
        service_s: float,
        memory_s: float,
    ) -> None:
        """Advance each model. There are `fewest` replicas with no floor, and `most` at the most."""
        span_s = moment.span_s
        arrivals = moment.sample.arrivals
        slots_per_replica = moment.capacity.slots
        fewest_ready = self._ready_without_floor.add(moment.now, fewest, startup_s)
        most_ready = self._ready_under_any_floor.add(moment.now, most, startup_s)
        self._add_models_up_to(most)

        fading = math.exp(-span_s / memory_s)
        self._requests = fading * self._requests + arrivals
        service_s = max(service_s, 1e-6)
        # In this span, the requests that a busy slot ends, and the share that ends if none waits.
        ended_per_slot = span_s / service_s
        ending_share = -math.expm1(-ended_per_slot)
        # With more requests in flight than this for each slot, a new one is late.
        punctual_per_slot = 1 + self._late_s / service_s

        for model in self._models:
            slots = slots_per_replica * max(fewest_ready, min(model.floor, most_ready))
            model.in_flight += arrivals
            model.in_flight -= min(slots * ended_per_slot, model.in_flight * ending_share)
            model.late_requests *= fading
            if model.in_flight > slots * punctual_per_slot:
                model.late_requests += arrivals
            model.replica_seconds *= fading
            model.replica_seconds += span_s * max(fewest, min(model.floor, most))

    def _add_models_up_to(self, replicas: int) -> None:
        """A higher floor than was ever needed has so far behaved like the highest one."""
        while self._models[-1].floor < replicas:
            highest = self._models[-1]
            floor = max(highest.floor + 1, int(highest.floor * _FLOOR_RATIO))
            self._models.append(replace(highest, floor=floor))

    def best_floor(self) -> int:
        """The floor with the best score, and the lowest of those on a tie."""
        if not self._requests:
            return 0
        return min(self._models, key=self._score).floor

    def _score(self, model: _Model) -> float:
        late_share = model.late_requests / self._requests
        return model.replica_seconds * math.exp(_LATENESS_WEIGHT * late_share)
