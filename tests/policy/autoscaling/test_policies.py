"""Both autoscaling policies, driven sample by sample."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.config import AutoscalingConfig
from miniserve.policy.autoscaling.autoscaler import Autoscaler
from miniserve.policy.autoscaling.signals import TICK_S, ReplicaCapacity, Sample
from miniserve.policy.autoscaling.target import move_level

properties = settings(max_examples=60, derandomize=True, deadline=None, database=None)


class Run:
    """An autoscaler whose replicas are ready at once."""

    def __init__(self, count, *, tick_s=TICK_S, slots=5, startup_s=1.0, cpus=math.inf, **options):
        self.config = AutoscalingConfig.parse({"max_replicas": 100} | options)
        self.scaler = Autoscaler(self.config)
        self.capacity = ReplicaCapacity(count, count, slots, startup_s, cpus)
        self.now, self.tick_s = 0.0, tick_s
        self.changes, self.reasons = [], []

    @property
    def count(self):
        return self.capacity.target

    @property
    def counts(self):
        return [count for _, count in self.changes]

    def tick(self, sample):
        self.now += self.tick_s
        if decision := self.scaler.decide(self.now, sample, self.capacity):
            assert decision.target != self.count
            self.capacity = replace(self.capacity, target=decision.target, ready=decision.target)
            self.changes.append((self.now, decision.target))
            self.reasons.append(decision.reason)
        assert self.scaler.note

    def hold(self, load, seconds):
        """Clients that keep `load` requests of a quarter of a second in flight."""
        for _ in range(round(seconds / self.tick_s)):
            peak = math.ceil(load)
            running = min(peak, self.count * self.capacity.slots)
            ended = round(running * self.tick_s / 0.25)
            self.tick(Sample(load, peak, running, peak - running, ended, ended, ended * 0.25))
        return self


def target(count, **options):
    knobs = {"target_ongoing_requests": 1, "upscale_delay_s": 1, "downscale_delay_s": 1}
    return Run(count, **knobs | options)


@pytest.mark.parametrize(
    ("count", "wish", "factor", "first_counts", "last"),
    [
        (100, 10, 0.1, [91, 83, 76], 10),
        (2, 0.2, 0.1, [2] * 7 + [1], 1),
        (5, 3.9, 0.6, [5, 5, 4], 4),
    ],
)
def test_a_factor_moves_a_carried_level(count, wish, factor, first_counts, last):
    run = target(count, downscaling_factor=factor).hold(wish, TICK_S)
    counts = [run.hold(wish, 1).count for _ in range(100)]
    assert counts[: len(first_counts)] == first_counts
    assert counts[-1] == last


def test_a_fall_goes_to_the_highest_wish_of_the_delay():
    run = target(10, downscale_delay_s=10, look_back_period_s=1)
    for _ in range(20):
        run.hold(8, 3).hold(2, 3)
    assert run.counts == [8]


def test_a_rise_goes_to_the_lowest_wish_of_the_delay():
    run = target(1, upscale_delay_s=10, downscale_delay_s=600, look_back_period_s=1)
    for _ in range(20):
        run.hold(4, 3).hold(9, 3)
    assert run.counts == [4]


def test_a_rise_never_passes_the_last_seconds_peak():
    run = target(1, upscale_delay_s=5, look_back_period_s=30).hold(100, 3).hold(3, 20)
    assert run.counts == [3]


def test_a_factor_above_one_does_not_pass_the_wish():
    assert target(1, upscaling_factor=3).hold(6, 10).counts == [6]


def test_float_dust_does_not_cost_a_replica():
    assert target(1, target_ongoing_requests=0.3).hold(2.1, 30).counts == [7]


def test_the_level_is_not_carried_above_the_maximum():
    run = target(1, max_replicas=3, downscaling_factor=0.5).hold(1000, 10)
    assert run.hold(0, 1.25).counts == [3, 2]


@pytest.mark.parametrize("tick_s", [0.25, 0.75])
def test_delays_are_seconds_however_slow_the_passes(tick_s):
    run = target(3, downscale_delay_s=5, tick_s=tick_s).hold(2.9, 9)
    ((dropped_at, count),) = run.hold(0, 20).changes
    assert count == 1
    assert 5 <= dropped_at - 9 <= 5 + tick_s


def test_reasons_give_the_load_and_the_cap():
    run = target(1, target_ongoing_requests=2, max_replicas=3).hold(10, 5)
    capped = "10.0 in flight, target 2 each; 5 wanted, but max_replicas caps it at 3"
    assert (run.reasons, run.scaler.note) == ([capped], capped)
    run.hold(0, 3)
    assert (run.count, run.reasons[1]) == (1, "0 in flight for 1.0 s; min_replicas is 1")


def test_an_idle_start_stays_at_the_minimum():
    run = Run(2, min_replicas=2, max_replicas=10, upscaling_factor=2).hold(0, 100)
    assert not run.changes
    assert run.scaler.quiet


@pytest.mark.parametrize(
    ("count", "zero_delay_s", "falls"),
    [(3, 10, [(2, 1), (10, 0)]), (1, 0.5, [(0.5, 0)]), (3, None, [(2, 0)])],
)
def test_the_last_replica_has_a_delay_of_its_own(count, zero_delay_s, falls):
    run = target(count, min_replicas=0, downscale_delay_s=2, downscale_to_zero_delay_s=zero_delay_s)
    run.hold(count, 5).hold(0, 30)
    assert [(when - 5, count) for when, count in run.changes] == falls


both = pytest.mark.parametrize("knobs", [{}, {"downscale_delay_s": 5}], ids=["adaptive", "target"])


@both
def test_min_active_replicas_is_a_floor_only_under_traffic(knobs):
    run = Run(0, min_replicas=0, min_active_replicas=3, **knobs).hold(0, 10).hold(0.2, 100)
    assert run.changes == [(10.25, 3)]
    assert run.hold(0, 30).counts == [3, 0]


@both
def test_no_data_is_not_zero_load(knobs):
    run = Run(4, min_replicas=0, **knobs).hold(0, 1)
    for _ in range(1000):
        run.tick(None)
    assert not run.hold(0, 1).changes
    assert not run.scaler.quiet


@both
def test_a_count_set_from_outside_is_kept_until_there_is_evidence(knobs):
    run = Run(1, **knobs).hold(1, 100)
    run.capacity = replace(run.capacity, target=6, ready=6)
    assert not run.hold(1, 4).changes
    assert run.hold(1, 30).counts == [1]


@both
def test_a_count_outside_the_bounds_is_brought_in_even_without_data(knobs):
    run = Run(9, max_replicas=4, **knobs)
    run.tick(None)
    assert (run.counts, run.reasons) == ([4], ["max_replicas is 4"])


def test_a_quiet_spell_does_not_count_towards_the_upscale_delay():
    run = target(1, upscale_delay_s=5).hold(0, 1)
    assert run.scaler.quiet
    run.now += 1000
    run.tick(Sample(mean=10 * TICK_S / 1000.25, peak=10, running=5, queued=5, arrivals=10))
    assert not run.hold(10, 4.5).changes
    assert run.hold(10, 7).count == 10


def one_at_a_time(run, rate, each_s, seconds, *, burns_cpu):
    """Replicas that serve one request at a time whatever their slots. CPU figures come late."""
    in_flight, cpu, carried = 0.0, [0.0, 0.0], 0.0
    for _ in range(round(seconds / TICK_S)):
        arrivals, carried = divmod(carried + rate * TICK_S, 1)
        workers = min(run.count, run.capacity.cpus) if burns_cpu else run.count
        done = int(min(in_flight + arrivals, workers * TICK_S / each_s))
        in_flight += arrivals - done
        present = max(int(in_flight), math.ceil(done * each_s / TICK_S))
        running = min(present, run.count * run.capacity.slots)
        cpu.append(done * each_s / TICK_S * burns_cpu)
        service_s = running * TICK_S if in_flight else done * each_s
        queued = present - running
        run.tick(
            Sample(present, present, running, queued, int(arrivals), done, service_s, 0.1, cpu[-3])
        )
    return run


def test_a_cpu_bound_handler_gets_a_second_replica_and_keeps_it():
    run = one_at_a_time(Run(1, cpus=2), 25, 0.05, 900, burns_cpu=True)
    assert run.counts == [2]
    assert run.changes[0][0] < 3


@pytest.mark.parametrize("earlier_rate", [0, 0.5, 8])
def test_cpu_bound_replicas_never_outnumber_the_cpus(earlier_rate):
    run = one_at_a_time(Run(1, cpus=2), earlier_rate, 0.05, 30, burns_cpu=True)
    assert one_at_a_time(run, 200, 0.05, 60, burns_cpu=True).counts == [2]
    assert "CPU-bound, and capped at 2" in run.scaler.note


def test_a_handler_that_only_waits_may_outnumber_the_cpus():
    assert Run(1, cpus=2).hold(40, 60).count > 4


def test_a_handler_that_blocks_its_loop_keeps_the_replicas_that_it_needs():
    run = one_at_a_time(Run(1, cpus=2), 50, 0.05, 240, burns_cpu=False)
    assert min(run.counts[1:]) >= 3
    assert run.count <= 4


delays = st.sampled_from([0, 0.5, 2, 5])
factors = st.none() | st.floats(0.02, 5)
target_knobs = st.fixed_dictionaries(
    {
        "target_ongoing_requests": st.floats(0.2, 10),
        "upscale_delay_s": delays,
        "downscale_delay_s": delays,
        "downscale_to_zero_delay_s": st.none() | delays,
        "upscaling_factor": factors,
        "downscaling_factor": factors,
        "look_back_period_s": st.none() | st.floats(0.01, 30),
    }
)
adaptive_knobs = st.fixed_dictionaries({"target_wait_s": st.floats(0.01, 10)})


@st.composite
def runs(draw, knobs=target_knobs | adaptive_knobs):
    low = draw(st.integers(0, 3))
    high = draw(st.integers(max(low, 1), 30))
    return Run(
        draw(st.integers(low, high)),
        slots=draw(st.integers(1, 10)),
        startup_s=draw(st.none() | st.floats(0.01, 5)),
        min_replicas=low,
        max_replicas=high,
        min_active_replicas=draw(st.none() | st.integers(max(low, 1), high)),
        **draw(knobs),
    )


loads = st.just(0) | st.floats(0.01, 200)
histories = st.lists(st.tuples(loads, st.floats(0.25, 10)), max_size=8)


@properties
@given(runs(), histories)
def test_the_count_stays_in_bounds_and_never_rises_with_nothing_in_flight(run, history):
    for load, seconds in history:
        before, seen = run.count, len(run.changes)
        counts = [before, *run.hold(load, seconds).counts[seen:]]
        assert run.config.min_replicas <= min(counts) <= max(counts) <= run.config.max_replicas
        if load:
            assert run.count >= (run.config.min_active_replicas or 1)
        else:
            assert all(later < earlier for earlier, later in pairwise(counts))


def without_factors(knobs):
    return {key: value for key, value in knobs.items() if not key.endswith("factor")}


@properties
@given(runs(target_knobs.map(without_factors) | adaptive_knobs), histories, loads)
def test_the_count_settles_under_constant_load(run, history, load):
    for earlier, seconds in history:
        run.hold(earlier, seconds)
    run.tick_s = 1
    changes = len(run.hold(load, 700).changes)
    assert len(run.hold(load, 200).changes) == changes
    assert run.scaler.quiet == (not load)


@properties
@given(st.integers(1, 40), st.floats(0.01, 60), st.floats(0.01, 5), st.floats(0.01, 5))
def test_every_factor_reaches_the_wish_without_passing_it(count, load, up, down):
    run = target(count, max_replicas=40, upscaling_factor=up, downscaling_factor=down, tick_s=1)
    counts = [count, *run.hold(load, 700).counts]
    assert counts[-1] == min(math.ceil(round(load, 6)), 40)
    assert counts in (sorted(counts), sorted(counts, reverse=True))


def test_a_level_within_a_tenth_of_the_wish_snaps_to_it():
    assert (move_level(4.2, 4, 0.6), move_level(4.4, 4, 0.6)) == (4, 4.16)
