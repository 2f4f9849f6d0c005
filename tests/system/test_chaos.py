import os

import pytest

from tests.support.chaos import BLOWS, Chaos


@pytest.mark.timeout(400)
def test_kills_and_pauses_fail_only_the_requests_on_a_killed_process(instance):
    seconds = float(os.environ.get("CHAOS_SECONDS", "12"))
    report = Chaos(instance, seed=1).run(seconds, rate=100)
    assert report.faults == []
    assert set(report.blows) == set(BLOWS)
    assert report.statuses[200] > report.statuses.total() / 2
