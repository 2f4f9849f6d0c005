"""What a count of busy slots does not show: batches, bottlenecks, shed requests and the past."""

import math
import random
import re
from collections import deque
from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from miniserve.config import DeploymentConfig
from miniserve.policy.autoscaling.signals import TICK_S, CalleeLoad, Sample
from miniserve.tools.simulate.batching import Batching
from miniserve.tools.simulate.simulator import Simulation
from tests.policy.autoscaling.test_policies import Run


def poisson(rate, seconds, start=0, seed=1):
    chance = random.Random(seed)
    times = accumulate(chance.expovariate(rate) for _ in range(int(rate * seconds)))
    return [start + time for time in times]


def simulate(arrivals, duration_s, scaling, startup_s=1, batching=None, **options):
    config = DeploymentConfig.parse({"autoscaling_config": scaling, **options})
    simulation = Simulation(config, startup_s, batching=batching)
    return simulation.run(arrivals, [duration_s] * len(arrivals))


def peak(result):
    return max(count for _, count in result.timeline)


def test_the_wait_for_a_batch_adds_replicas():
    scaling = {"max_replicas": 4, "target_wait_s": 0.1}
    result = simulate(poisson(22, 120), 0.04, scaling, batching=Batching(32, overhead_s=0.1))
    assert peak(result) >= 3
    assert sorted(result.waits)[int(0.99 * len(result.waits))] < 0.3
    assert "batches of 0.1 s + 0.04 s a call" in "".join(result.reasons)


def test_batches_that_are_soon_served_add_none():
    batching = Batching(32, overhead_s=0.1)
    assert peak(simulate(poisson(10, 120), 0.01, {"max_replicas": 4}, batching=batching)) == 1


def test_a_little_cpu_does_not_cap_a_deployment_with_many_slots():
    run = Run(3, slots=64, cpus=2, min_replicas=3)
    for _ in range(100):
        run.tick(Sample(4, 6, 4, arrivals=5, completed=5, service_s=1, cpu=0.05))
    assert "CPU" not in run.scaler.note


@pytest.mark.parametrize("knobs", [{}, {"upscale_delay_s": 1}], ids=["adaptive", "target"])
@pytest.mark.parametrize("limit", [{"max_wait_s": 0.05}, {"max_queued_requests": 1}])
def test_refused_requests_count_as_demand(knobs, limit):
    result = simulate(poisson(50, 60), 1, {"max_replicas": 30, **knobs}, **limit)
    assert None in result.waits[:100]
    assert result.waits[-1000:].count(None) < 30


def behind_a_bottleneck(run, rate, answers_per_s, seconds, callee=None):
    """All requests share something that answers `answers_per_s`, in the order that they came."""
    sent_at = deque()
    queued = 0
    for _ in range(round(seconds / TICK_S)):
        arrivals = round(rate * TICK_S)
        ended = [sent_at.popleft() for _ in range(min(len(sent_at), int(answers_per_s * TICK_S)))]
        queued += arrivals
        while queued and len(sent_at) < run.count * run.capacity.slots:
            queued -= 1
            sent_at.append(run.now)
        running = len(sent_at)
        callees = {}
        if callee:
            callees[callee] = CalleeLoad(running, len(ended), slots=5, is_full=running >= 5)
        sample = Sample(
            mean=running + queued,
            peak=running + queued,
            running=running,
            queued=queued,
            arrivals=arrivals,
            completed=len(ended),
            service_s=sum(run.now - at for at in ended),
            oldest_s=run.now - sent_at[0],
            callees=callees,
        )
        run.tick(sample)
    return run


def test_callers_of_a_full_callee_stop_at_twice_its_slots():
    run = behind_a_bottleneck(Run(1), rate=20, answers_per_s=4, seconds=120, callee="Model")
    assert run.counts == [2]
    assert "its requests wait for Model, whose 5 slots are full" in run.scaler.note


@pytest.mark.parametrize(("rate", "answers_per_s"), [(20, 4), (40, 8), (40, 16)])
def test_rises_stop_when_they_bring_no_more_answers(rate, answers_per_s):
    run = behind_a_bottleneck(Run(1), rate, answers_per_s, seconds=240)
    assert run.count <= 25
    assert run.counts.count(2 * run.count) == 2  # The tries after 35 s and after 70 s more.
    assert re.search(r"running requests got [\d.]+ answers/s", run.scaler.note)


def test_rises_go_on_once_the_bottleneck_has_gone():
    run = behind_a_bottleneck(Run(1), rate=20, answers_per_s=4, seconds=30, callee="Model")
    assert run.hold(100, 30).count >= 20


def bursts(period_s, count):
    starts = range(0, period_s * count, period_s)
    return [at for start in starts for at in poisson(20, 5, start, seed=start)]


def test_replicas_are_kept_for_bursts_that_end_before_a_start_up_does():
    arrivals = bursts(period_s=120, count=20)
    result = simulate(arrivals, 1, {"max_replicas": 100}, startup_s=10)
    assert max(result.waits[len(arrivals) // 2 :]) < 2
    assert peak(result) <= 10


def test_replicas_are_not_kept_after_a_burst_that_does_not_return():
    arrivals = sorted([*poisson(1, 1200), *poisson(20, 30, start=100)])
    result = simulate(arrivals, 1, {"max_replicas": 100}, startup_s=10)
    fell_at, count = result.timeline[-1]
    assert peak(result) >= 4
    assert count == 1
    assert fell_at < 400


ARITHMETIC = re.compile(
    r"= (?P<busy>[\d.]+) busy slots(?: \+ (?P<extra>[\d.]+) .* =|, but .* only) (?P<total>[\d.]+), "
    r"(?P<slots>\d+) a replica, so (?P<count>\d+)"
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.floats(0.2, 40), min_size=1, max_size=4),
    st.floats(0.05, 5),
    st.integers(1, 8),
    st.floats(0, 10),
)
def test_every_reason_adds_up_to_its_count(rates, duration_s, slots, startup_s):
    arrivals = sorted(at for step, rate in enumerate(rates) for at in poisson(rate, 20, 40 * step))
    scaling = {"min_replicas": 0, "max_replicas": 12}
    result = simulate(arrivals, duration_s, scaling, startup_s, max_ongoing_requests=slots)
    for (_, count), reason in zip(result.timeline[1:], result.reasons[1:], strict=True):
        last_number = re.findall(r"\d+", reason)[-1]
        assert int(last_number) == count or (count == 0 and reason.startswith("0 in flight"))
        if "busy slots" in reason:
            found = ARITHMETIC.search(reason)
            total = float(found["total"])
            assert math.ceil(round(total / int(found["slots"]), 9)) == int(found["count"])
            if found["extra"]:
                assert float(found["busy"]) + float(found["extra"]) == pytest.approx(total)
