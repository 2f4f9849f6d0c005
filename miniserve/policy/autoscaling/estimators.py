"""The estimates that the adaptive policy works from: load, CPU use, and a stalled queue.

Each class has an `observe()` method, which the policy calls once for each sample, and attributes
that hold the current estimate. The constants are tuned values. In general, a longer memory gives a
steadier estimate that follows a real change later.
"""

import math

from miniserve.policy.autoscaling.signals import Moment

# The mean service time covers about the last 100 requests or the last 5 s, whichever holds more
# requests. Each completed request multiplies the weight of earlier ones by 1 - 1/100.
_SERVICE_DECAY_PER_REQUEST = 0.99
_SERVICE_MEMORY_S = 5.0

# The shortest memory of the short-term rate is two ticks. With less, it is mostly noise.
_MIN_SHORT_MEMORY_S = 0.5
# The memory of the long-term rate: a fixed part, plus a multiple of the short-term memory.
_LONG_MEMORY_BASE_S = 10
_LONG_MEMORY_FACTOR = 2
# The standard deviations of the short-term rate that are taken as noise. With fewer, the policy
# would follow a real rise sooner, and also start replicas for noise.
_NOISE_DEVIATIONS = 2

# The service time on crowded (full) replicas is trusted after this many requests per slot, and for
# this long after it was last measured. It keeps replicas, so a wrong figure costs replica time.
_CROWDED_REQUESTS_PER_SLOT = 4
_CROWDED_MEMORY_S = 300.0
# A smaller slowdown on full replicas is taken as ordinary variation between requests.
_MIN_CROWDED_SLOWDOWN = 2
# Sharing a replica between n slots makes a request at most n times slower. A larger slowdown,
# beyond this margin for noise, means that the work itself has changed.
_MAX_CROWDED_SLOWDOWN_PER_SLOT = 1.25

# CPU figures lag by up to half a second, so they are averaged over several reports.
_CPU_MEMORY_S = 3.0
# The cores of one replica at which a deployment starts and stops counting as CPU-bound. The second
# is lower because replicas that compete for cores get less each, and are still CPU-bound.
_CPU_BOUND_ENTER_CORES = 0.6
_CPU_BOUND_LEAVE_CORES = 0.3
# The CPU of a full replica is estimated for at most this many requests. A replica with many slots
# seldom fills them, and the framework's own CPU time would make it look CPU-bound.
_MAX_EXTRAPOLATED_SLOTS = 10
# Avoids a division by zero when no request is running.
_MIN_RUNNING = 0.01

# The accepted chance of a late request at the estimated load. It is above the goal of 1% because
# the hold keeps the highest recent estimate, which adds a margin of its own.
_LATE_PROBABILITY = 0.03
# The coefficients of an approximation of Erlang's C formula. See `spare_slots()`.
_ERLANG_LINEAR = 1.2
_ERLANG_QUADRATIC = 0.3
# A smaller load counts as none, which avoids a division by zero.
_NEGLIGIBLE_LOAD = 1e-9


def spare_slots(load: float, service_s: float, wait_s: float) -> float:
    """The slots beyond the load with which random arrivals seldom wait longer than `wait_s`.

    In Erlang's queue (M/M/c) with x spare slots, a request has to wait with a probability close to
    exp(-1.2 b - 0.3 b²), where b = x / √load. If it has to, it waits longer than `wait_s` with the
    probability exp(-x × wait_s / service_s). Setting the product of the two to the accepted
    probability gives a quadratic equation in x, and this function returns its positive root.
    """
    if load < _NEGLIGIBLE_LOAD:
        return 0.0
    # The equation is: quadratic × x² + linear × x = constant.
    quadratic = _ERLANG_QUADRATIC / load
    linear = _ERLANG_LINEAR / math.sqrt(load) + wait_s / service_s
    constant = -math.log(_LATE_PROBABILITY)
    return 2 * constant / (linear + math.sqrt(linear * linear + 4 * quadratic * constant))


def smooth_rate(rate: float, amount: float, span_s: float, memory_s: float) -> float:
    """Update an exponentially weighted rate with an `amount` that was spread over `span_s`.

    `memory_s` is the time constant: data of that age has 1/e of the weight of new data.
    """
    if span_s <= 0:
        return rate + amount / memory_s  # The limit of the formula below.
    new_weight = -math.expm1(-span_s / memory_s)
    return rate + new_weight * (amount / span_s - rate)


class _ServiceTime:
    """A moving average of the time that a request spends at a replica."""

    def __init__(self) -> None:
        self.mean_s = 0.0
        self.requests = 0.0
        """The requests behind the mean. An older request counts as less than one."""
        self.updated_at = 0.0

    def observe(self, moment: Moment) -> None:
        """Add a sample in which at least one request completed."""
        sample = moment.sample
        decay_by_count = _SERVICE_DECAY_PER_REQUEST**sample.completed
        decay_by_time = math.exp(-moment.span_s / _SERVICE_MEMORY_S)
        earlier_requests = self.requests * max(decay_by_count, decay_by_time)
        self.requests = earlier_requests + sample.completed
        self.mean_s = (self.mean_s * earlier_requests + sample.service_s) / self.requests
        self.updated_at = moment.now


class LoadEstimator:
    """Estimates the load: the slots that would be busy if no request had to queue.

    The load is the arrival rate times the service time (Little's law). Requests in flight would be
    simpler to count, but they include the backlog. That grows for as long as replicas take to
    start, and so calls for many times the replicas that the traffic needs.
    """

    def __init__(self, target_wait_s: float) -> None:
        self._target_wait_s = target_wait_s
        self._service_time = _ServiceTime()
        self._crowded_service_time = _ServiceTime()  # Measured only while requests are queued.
        self._uncorrected_long_rate = 0.0
        self._long_coverage = 0.0  # How much of the long-term memory holds data, from 0 to 1.

        self.short_term_rate = 0.0
        """Arrivals per second, averaged over a short time."""
        self.rate = 0.0
        """The long-term arrival rate, or the short-term one minus its noise if that is higher."""
        self.service_s = 0.0
        """The mean service time. Until a request has completed, the age of the oldest one."""
        self.unanswered_s = 0.0
        """How long requests have been running without any of them completing."""
        self.busy_slots = 0.0
        """The load: `rate` times `service_s`."""

    def observe(self, moment: Moment) -> None:
        self._update_service_time(moment)
        self._update_rates(moment.sample.arrivals, moment.span_s)
        self.busy_slots = self.rate * self.service_s

    def _update_service_time(self, moment: Moment) -> None:
        sample = moment.sample
        if sample.completed:
            self._service_time.observe(moment)
            if sample.queued:
                self._crowded_service_time.observe(moment)

        if self._service_time.requests:
            self.service_s = self._service_time.mean_s
        else:
            self.service_s = sample.oldest_s
        self.unanswered_s = min(sample.oldest_s, moment.now - self._service_time.updated_at)

    def _update_rates(self, arrivals: int, span_s: float) -> None:
        # The slots and the queue absorb a peak that is shorter than a request or the allowed wait.
        short_memory_s = max(self.service_s, self._target_wait_s, _MIN_SHORT_MEMORY_S)
        long_memory_s = _LONG_MEMORY_BASE_S + _LONG_MEMORY_FACTOR * short_memory_s
        self.short_term_rate = smooth_rate(self.short_term_rate, arrivals, span_s, short_memory_s)
        self._uncorrected_long_rate = smooth_rate(
            self._uncorrected_long_rate, arrivals, span_s, long_memory_s
        )

        # An average that starts from zero is too low at first, which dividing by its coverage
        # corrects. The lower limit keeps the first few arrivals from giving a huge rate.
        self._long_coverage = smooth_rate(self._long_coverage, span_s, span_s, long_memory_s)
        long_term_rate = self._uncorrected_long_rate / max(
            self._long_coverage, short_memory_s / long_memory_s
        )

        # For Poisson arrivals, the variance of a smoothed rate is rate / (2 × memory).
        deviation = math.sqrt(self.short_term_rate / (2 * short_memory_s))
        rate_without_noise = self.short_term_rate - _NOISE_DEVIATIONS * deviation
        self.rate = max(long_term_rate, rate_without_noise)

    def busy_slots_if_crowded(self, moment: Moment) -> float:
        """The load as it would be on full replicas, or 0 if requests do not slow each other down.

        A handler that blocks its event loop looks fast while there are plenty of replicas. A policy
        that saw only that would remove a replica, find the rest overloaded, and add it back.
        """
        crowded = self._crowded_service_time
        slots = moment.capacity.slots
        if crowded.requests < _CROWDED_REQUESTS_PER_SLOT * slots:
            return 0.0
        if moment.now - crowded.updated_at >= _CROWDED_MEMORY_S:
            return 0.0

        shortest_s = _MIN_CROWDED_SLOWDOWN * self.service_s
        longest_s = _MAX_CROWDED_SLOWDOWN_PER_SLOT * slots * self.service_s
        if shortest_s < crowded.mean_s < longest_s:
            return self.rate * crowded.mean_s
        return 0.0


class CpuEstimator:
    """Estimates the CPU that requests use, and whether it runs out before a replica's slots do."""

    def __init__(self) -> None:
        self._mean_cores = 0.0
        self._mean_running = 0.0
        self._cores_of_full_replica = 1.0
        self.is_cpu_bound = False

    def observe(self, moment: Moment) -> None:
        sample = moment.sample
        capacity = moment.capacity
        span_s = moment.span_s

        running = min(sample.mean, capacity.ready * capacity.slots)
        core_seconds = sample.cpu * span_s
        slot_seconds = running * span_s
        self._mean_cores = smooth_rate(self._mean_cores, core_seconds, span_s, _CPU_MEMORY_S)
        self._mean_running = smooth_rate(self._mean_running, slot_seconds, span_s, _CPU_MEMORY_S)

        # One core fills a Python process, unless the replica shows that it can use more.
        cores_per_replica = sample.cpu / max(capacity.ready, 1)
        self._cores_of_full_replica = max(cores_per_replica, 1)

        slots = min(capacity.slots, _MAX_EXTRAPOLATED_SLOTS)
        cores_if_full = slots * self._mean_cores / max(self._mean_running, _MIN_RUNNING)
        threshold = _CPU_BOUND_LEAVE_CORES if self.is_cpu_bound else _CPU_BOUND_ENTER_CORES
        self.is_cpu_bound = cores_per_replica >= threshold or cores_if_full >= threshold

    def replicas_filled_by(self, busy_slots: float) -> float:
        """How many replicas' CPU a load would fill. It is never less than the CPU in use."""
        growth = max(1, busy_slots / max(self._mean_running, _MIN_RUNNING))
        return self._mean_cores * growth / self._cores_of_full_replica


class StallDetector:
    """Detects a queue that outlasts the allowed wait without shrinking, while no replica starts.

    This catches what rates miss, such as slots that are held by requests that never end.
    """

    def __init__(self, target_wait_s: float) -> None:
        self._target_wait_s = target_wait_s
        # The queue is compared with a checkpoint, which is renewed whenever there is progress.
        self._checkpoint_at = 0.0
        self._queued_at_checkpoint = 0
        self._completed_since_checkpoint = 0
        self.is_stalled = False

    def observe(self, moment: Moment) -> None:
        sample = moment.sample
        self._completed_since_checkpoint += sample.completed

        is_scaling = moment.capacity.ready != moment.capacity.target
        has_shrunk = sample.queued < self._queued_at_checkpoint
        # Each completed request frees a slot for a queued one.
        were_all_served = self._completed_since_checkpoint >= self._queued_at_checkpoint
        if is_scaling or has_shrunk or were_all_served:
            self._checkpoint_at = moment.now
            self._queued_at_checkpoint = sample.queued
            self._completed_since_checkpoint = 0

        self.is_stalled = moment.now - self._checkpoint_at >= self._target_wait_s
