import pytest
from hypothesis import given
from hypothesis import strategies as st

from miniserve.policy import rollout
from miniserve.policy.rollout import Census, Moves

counts = st.integers(0, 12)
censuses = st.builds(Census, counts, counts, counts, counts, counts)


@pytest.mark.parametrize(
    ("target", "percentage", "step"),
    [
        (100, 0.29, 29),
        (100, 0.57, 57),
        (10, 0.2, 2),
        (14, 0.2, 2),
        (4, 0.2, 1),
        (0, 1, 1),
        (7, 1, 7),
    ],
)
def test_a_step_is_the_exact_share_rounded_down_and_at_least_one(target, percentage, step):
    assert rollout.step_size(target, percentage) == step


@pytest.mark.parametrize(
    ("target", "percent", "surge"),
    [(10, None, 2), (10, 0, 0), (10, 1, 1), (10, 25, 3), (100, 7, 7)],
)
def test_surge_is_a_step_or_else_its_share_rounded_up(target, percent, surge):
    assert rollout.surge_size(target, 2, percent) == surge


@pytest.mark.parametrize(
    ("target", "census", "moves"),
    [
        (3, Census(old=3), Moves(start=1)),
        (3, Census(old=3, starting=1), Moves()),
        (3, Census(old=3, unplaced=1), Moves()),
        (3, Census(old=3, ready=1), Moves(start=1, stop_old=1)),
        (3, Census(old=1, ready=3), Moves(stop_old=1)),
        (6, Census(old=3, starting=1), Moves(start=3)),  # Added capacity is outside the step.
        (1, Census(old=3, starting=1), Moves(stop_old=2)),
        (0, Census(old=2, ready=1, starting=1), Moves(stop_old=2, stop_new=2)),
    ],
)
def test_start_first_by_one(target, census, moves):
    assert rollout.start_first(target, census, surge=1) == moves


@pytest.mark.parametrize(
    ("census", "moves"),
    [
        (Census(old=3), Moves(stop_old=1)),
        (Census(old=2, stopping=1), Moves()),
        (Census(old=2), Moves(start=1)),
        (Census(old=2, starting=1), Moves()),
        (Census(old=2, ready=1), Moves(stop_old=1)),
        (Census(old=1), Moves(start=2)),
    ],
)
def test_stop_first_by_one_of_three(census, moves):
    assert rollout.stop_first(3, census, floor=2) == moves


def after(census, moves):
    """New replicas that serve nothing yet are stopped before those that do."""
    waiting = census.starting + census.unplaced + moves.start - moves.stop_new
    assert 0 <= moves.stop_old <= census.old
    assert census.ready + waiting >= 0
    return Census(
        old=census.old - moves.stop_old,
        ready=census.ready + min(0, waiting),
        starting=max(0, waiting),
        stopping=census.stopping + moves.stop_old - min(0, waiting),
    )


@given(counts, censuses, st.integers(1, 5))
def test_start_first_keeps_the_target_serving_and_stays_within_the_surge(target, census, surge):
    then = after(census, rollout.start_first(target, census, surge))
    assert then.old + then.ready >= min(target, census.old + census.ready)
    assert then.old + then.ready + then.starting <= target + surge
    assert rollout.start_first(target, then, surge) == Moves()


@given(counts, censuses, st.integers(1, 5))
def test_stop_first_keeps_its_floor_and_never_needs_extra_room(target, census, step):
    moves = rollout.stop_first(target, census, target - step)
    then = after(census, moves)
    assert then.old + then.ready >= min(target - step, census.old + census.ready)
    assert not moves.start or sum(then) <= target


@given(counts, censuses, st.integers(1, 5), st.booleans(), st.randoms())
def test_an_update_ends_whichever_replica_is_next_to_move(target, census, step, is_surging, random):
    for _ in range(200):
        if is_surging:
            census = after(census, rollout.start_first(target, census, step))
        else:
            census = after(census, rollout.stop_first(target, census, target - step))
        if census.starting and (random.random() < 0.5 or not census.stopping):
            census = census._replace(starting=census.starting - 1, ready=census.ready + 1)
        else:
            census = census._replace(stopping=max(0, census.stopping - 1))
    assert census == Census(ready=target)


@pytest.mark.parametrize(
    ("in_flight", "target", "extra"),
    [(0, 2, 0), (10, 2, 0), (11, 2, 1), (1000, 2, 6), (1000, 8, 0)],
)
def test_a_queue_calls_for_replicas_up_to_the_maximum(in_flight, target, extra):
    assert rollout.replicas_for_backlog(in_flight, 5, target, max_replicas=8) == extra


def test_the_first_retry_is_at_once_and_the_wait_then_doubles_up_to_ten_seconds():
    delays = [rollout.retry_delay(failures) for failures in (-3, 1, 2, 3, 4, 9, 10**6)]
    assert delays == [0, 0, 0.1, 0.2, 0.4, 10, 10]
