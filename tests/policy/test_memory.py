from miniserve.policy.memory import EARLY_GENERATIONS, EARLY_S, SETTLE_S, Lineage, MemoryBudget

LIMIT = 100


def fresh(lineage, size=50):
    budget = MemoryBudget(LIMIT, lineage, now=0)
    budget.on_ready(size)
    return budget


def outgrow(lineage, now):
    budget = fresh(lineage)
    budget.on_size(LIMIT + 1, now)
    return budget


def test_a_replica_is_replaced_only_above_its_limit():
    budget = fresh(Lineage())
    budget.on_size(LIMIT, now=1)
    assert not budget.is_exceeded
    budget.on_size(LIMIT + 1, now=2)
    assert budget.is_exceeded


def test_a_replica_that_starts_above_the_limit_is_kept_until_it_has_grown_by_a_quarter():
    budget = fresh(Lineage(), size=200)
    budget.on_size(250, now=1)
    assert not budget.is_exceeded
    budget.on_size(251, now=2)
    assert budget.is_exceeded


def test_a_slow_leak_is_replaced_in_every_generation():
    lineage = Lineage()
    assert all(outgrow(lineage, EARLY_S + 1).is_exceeded for _ in range(10))


def test_replacements_end_when_every_generation_passes_the_limit_at_once():
    lineage = Lineage()
    assert all(outgrow(lineage, now=1).is_exceeded for _ in range(EARLY_GENERATIONS))
    kept = outgrow(lineage, now=1)
    kept.on_size(160, now=1 + SETTLE_S)
    assert not kept.is_exceeded
    assert kept.need == 160
    kept.on_size(201, now=100)
    assert kept.is_exceeded


def test_replicas_that_run_side_by_side_are_one_generation():
    lineage = Lineage()
    for budget in [fresh(lineage) for _ in range(10)]:
        budget.on_size(LIMIT + 1, now=1)
    assert outgrow(lineage, now=1).is_exceeded
