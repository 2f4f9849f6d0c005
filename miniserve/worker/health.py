"""The periodic health checks of one replica."""

from collections.abc import Callable
from typing import NamedTuple

import anyio

from miniserve.exceptions import MiniserveError
from miniserve.spec import ReplicaConfig
from miniserve.wire.channel import Channel
from miniserve.wire.messages import CheckHealth

_UNHEALTHY_AFTER_FAILURES = 3
_TIMEOUT_MARGIN_S = 0.5
"""A replica whose event loop runs reports a slow check itself. This lets that report come first."""


class HealthFailure(NamedTuple):
    error: str
    is_stuck: bool
    """The replica did not answer at all, so it could not finish its calls either."""


class HealthChecker:
    """Checks a replica once in each `health_check_period_s`, while `is_ready()` is true."""

    def __init__(self, config: ReplicaConfig, is_ready: Callable[[], bool]) -> None:
        self._config = config
        self._is_ready = is_ready
        self._sleep_scope = anyio.CancelScope()

    def configure(self, config: ReplicaConfig) -> None:
        """Use a new period and timeout, without waiting for the old period to end."""
        self._config = config
        self._sleep_scope.cancel()

    async def wait_until_unhealthy(self, replica: Channel) -> HealthFailure:
        """Run checks until too many have failed in a row, and describe the last of those."""
        failures = 0
        while True:
            await self._wait_until_due()
            failure = await self._check(replica)
            if failure is None:
                failures = 0
                continue
            failures += 1
            if failures == _UNHEALTHY_AFTER_FAILURES:
                error = f"It failed {failures} health checks in a row.\n{failure.error}"
                return HealthFailure(error, failure.is_stuck)

    async def _wait_until_due(self) -> None:
        while True:
            with anyio.CancelScope() as self._sleep_scope:
                await anyio.sleep(self._config.health_check_period_s)
            if self._is_ready() and not self._sleep_scope.cancelled_caught:
                return

    async def _check(self, replica: Channel) -> HealthFailure | None:
        timeout_s = self._config.health_check_timeout_s
        try:
            await replica.ask(CheckHealth(), timeout_s + _TIMEOUT_MARGIN_S)
        except MiniserveError as error:
            return HealthFailure(str(error), is_stuck=False)
        except OSError:  # This includes TimeoutError.
            text = f"Its event loop is stuck: it did not answer in {timeout_s:g} s."
            return HealthFailure(text, is_stuck=True)
        return None
