"""Sends the load, in a closed loop of clients or in an open loop that keeps to a schedule."""

import asyncio
import errno
import math
import resource
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import uvloop

from miniserve import __version__
from miniserve.tools.load.request import Request
from miniserve.tools.load.results import Results
from miniserve.tools.load.schedule import Stage, level_at

MAX_IN_FLIGHT = 20_000


@dataclass
class Plan:
    """A closed loop has `clients`. An open loop has `schedule`: when each request is due."""

    request: Request
    clients: Sequence[Stage] = ()
    schedule: Iterable[tuple[float, Request]] = ()
    duration_s: float = math.inf
    requests: float = math.inf
    timeout_s: float = 60.0


def generate(plan: Plan, results: Results, on_sample: Callable[[], None] = lambda: None) -> None:
    """Run the plan. One SIGINT or SIGTERM ends the sending, and another ends the waiting."""

    async def main() -> None:
        # Idle connections are dropped before a server would, which could cost a request.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
        async with aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
            headers={"User-Agent": f"miniserve/{__version__}"},
            skip_auto_headers=("Accept-Encoding", "Content-Type"),
            auto_decompress=False,
        ) as session:
            # aiohttp would quietly send a GET again when its connection breaks, which hides an
            # error and makes the server count two. It has no public switch for that.
            session._retry_connection = False
            await _Run(plan, results, session).run(on_sample)

    uvloop.run(main())


def _most_connections() -> int:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = 64
    # macOS reports no hard limit, yet refuses more than 10,240.
    for wanted in (MAX_IN_FLIGHT + spare, 10_240, hard):
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
            return max(1, min(MAX_IN_FLIGHT, max(soft, wanted) - spare))
    return max(1, soft - spare)


class _Run:
    def __init__(self, plan: Plan, results: Results, session: aiohttp.ClientSession) -> None:
        self.plan, self.results, self.session = plan, results, session
        self.most = _most_connections()
        self.stopped = False
        self.tasks = asyncio.TaskGroup()
        # The loop's own clock counts whole milliseconds.
        self.start = time.perf_counter()

    def now(self) -> float:
        return time.perf_counter() - self.start

    async def run(self, on_sample: Callable[[], None]) -> None:
        results, cpu = self.results, time.process_time()
        sending = asyncio.create_task(self._send_all())
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self._interrupt, sending)
        while not sending.done():
            await asyncio.wait([sending], timeout=0.5 if self.plan.duration_s <= 30 else 1)
            # A sliver of time at the end would show wild rates.
            if not results.samples or self.now() - results.samples[-1].time_s > 0.25:
                results.sample(self.now())
                on_sample()
        results.elapsed_s, results.cpu_s = self.now(), time.process_time() - cpu
        if not sending.cancelled():
            sending.result()

    def _interrupt(self, sending: asyncio.Task[None]) -> None:
        if self.results.interrupted:
            sending.cancel()
        self.results.interrupted = self.stopped = True

    def _warn(self, text: str) -> None:
        if text not in self.results.warnings:
            self.results.warnings.append(text)

    async def _send_all(self) -> None:
        async with self.tasks:
            await (self._closed_loop() if self.plan.clients else self._open_loop())

    async def _closed_loop(self) -> None:
        clients: dict[int, asyncio.Task[None]] = {}
        while not self.stopped and (now := self.now()) < self.plan.duration_s:
            wanted = math.ceil(level_at(self.plan.clients, now))
            if wanted > self.most:
                self._warn(f"The limit on open files allowed only {self.most} clients.")
            for index in range(min(wanted, self.most)):
                if index not in clients or clients[index].done():
                    clients[index] = self.tasks.create_task(self._client(index))
            due = self.now() + 0.02
            await asyncio.sleep(0.02)
            self.results.lag.add(max(0, self.now() - due))

    async def _client(self, index: int) -> None:
        while not self.stopped and (now := self.now()) < self.plan.duration_s:
            if index >= level_at(self.plan.clients, now):
                return
            self._count()
            if not await self._send(self.plan.request, now):
                await asyncio.sleep(0.01)  # A server that is down refuses faster than is useful.

    async def _open_loop(self) -> None:
        results, end = self.results, self.plan.duration_s
        for due, request in self.plan.schedule:
            if due >= end:
                break
            await self._sleep_until(due)
            if results.sent % 64 == 0:
                await asyncio.sleep(0)  # Answers must be read even while the schedule is behind.
            while results.sent - results.ended >= self.most and not self.stopped:
                self._warn(f"Requests were held back, since {self.most} were already in flight.")
                await asyncio.sleep(0.005)
            if self.now() > end + 1:
                self._warn(f"The requests due after {due:.1f} s were not sent: time had run out.")
                return
            if self.stopped:
                return
            self._count()
            self.tasks.create_task(self._send_due(request, due))
        if end < math.inf:
            await self._sleep_until(end)

    async def _sleep_until(self, due: float) -> None:
        # Timers are good to a millisecond, and their lateness would count as latency. So aim early.
        while not self.stopped and (left := due - self.now()) > 0.001:
            await asyncio.sleep(min(max(left - 0.0005, 0.001), 0.1))

    def _count(self) -> None:
        self.results.sent += 1
        self.stopped = self.results.sent >= self.plan.requests

    async def _send_due(self, request: Request, due: float) -> None:
        now = self.now()
        self.results.lag.add(max(0, now - due))
        await self._send(request, min(due, now))

    async def _send(self, request: Request, since: float) -> bool:
        """Send one request and record its outcome. False if it broke off."""
        results = self.results
        method, url, headers, body = request
        try:
            async with (
                asyncio.timeout(self.plan.timeout_s),
                self.session.request(
                    method, url, headers=headers, data=body, allow_redirects=False
                ) as response,
            ):
                results.statuses[response.status] += 1
                # A stream sends its headers at once, so it is the body's first byte that matters.
                await response.content.readany()
                results.first_byte.add(self.now() - since)
                while await response.content.readany():
                    pass
        except asyncio.CancelledError:
            results.errors["abandoned"] += 1
            raise
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            results.errors[kind := _kind(error)] += 1
            if kind == "timeout":
                # Leaving the slowest requests out would flatter the percentiles.
                results.add_latency(self.now() - since)
            return False
        finally:
            results.ended += 1
        results.add_latency(self.now() - since)
        if response.status >= 400:
            results.errors[f"HTTP {response.status}"] += 1
        return True


def _kind(error: Exception) -> str:
    match error:
        case TimeoutError():
            return "timeout"
        case aiohttp.ClientSSLError():
            return "TLS failed"
        case aiohttp.ClientConnectorDNSError():
            return "unknown host"
        case OSError(errno=errno.EMFILE | errno.EADDRNOTAVAIL):
            return "generator out of sockets"
        case aiohttp.ClientConnectorError():
            return "connection refused" if error.errno == errno.ECONNREFUSED else "cannot connect"
        case aiohttp.ClientPayloadError():
            return "response cut short"
        case aiohttp.ClientConnectionError() | OSError():
            return "connection lost"
    return "invalid response"
