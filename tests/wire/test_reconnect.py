import asyncio

import pytest

from miniserve.wire import reconnect
from miniserve.wire.auth import LinkRefusedError


async def test_retries_slow_down_during_an_outage_and_are_quick_again_after_it(monkeypatch):
    outcomes = [OSError()] * 20 + ["link", LinkRefusedError("wrong token")]
    delays, outages, used = [], [], []

    async def sleep(delay_s):
        delays.append(delay_s)

    async def connect():
        outcome = outcomes.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def use(link):
        used.append(link)

    def on_failure(error, outage_s):
        outages.append(outage_s)

    monkeypatch.setattr(reconnect, "monotonic", lambda: sum(delays))
    with monkeypatch.context() as patch:
        patch.setattr(asyncio, "sleep", sleep)
        await reconnect.stay_connected(connect, use, on_failure, lambda: not outcomes)

    assert used == ["link"]
    assert delays[:20] == sorted(delays[:20]) and (delays[0], delays[19]) == (0.05, 1)
    assert outages[19] == pytest.approx(sum(delays[:19]))
    assert outages[20] < 0.1 and delays[-1] < 0.1
