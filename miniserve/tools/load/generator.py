"""Sends the load, in a closed loop or in an open loop.

In a closed loop, each client sends its next request when the last one has ended, so the load falls
when the server slows down. In an open loop, each request is sent when it is due, and its latency
counts from then. All times are seconds since the start of the run.
"""

import asyncio
import errno
import itertools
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
from miniserve.tools.load.tokens import TokenStream

MAX_IN_FLIGHT = 20_000

# File descriptors that are left for other uses than connections.
_SPARE_FILES = 64
# macOS reports no hard limit on open files, yet refuses more than this.
_MACOS_MAX_FILES = 10_240
# Idle connections are closed before a server would close them, which could cost a request.
_KEEP_ALIVE_S = 2

# A short run is sampled more often, so that its plot has enough points.
_SHORT_RUN_S = 30
_SHORT_RUN_SAMPLE_INTERVAL_S = 0.5
_SAMPLE_INTERVAL_S = 1.0
# The last interval is dropped if it is shorter than this, because its rates would be erratic.
_MIN_SAMPLE_INTERVAL_S = 0.25

# How often a closed loop adds clients, and measures its own lag.
_CLIENT_CHECK_INTERVAL_S = 0.02
# A server that is down refuses at once. Without a pause, clients would spin.
_PAUSE_AFTER_FAILURE_S = 0.01

# An open loop that is behind never sleeps, so it yields after this many requests to read responses.
_REQUESTS_PER_YIELD = 64
# How often it looks for room while the requests in flight are at their limit.
_ROOM_CHECK_INTERVAL_S = 0.005
# How long after the planned end it may still send requests that are overdue.
_MAX_OVERRUN_S = 1
_TIMER_RESOLUTION_S = 0.001
# Long sleeps are split up, so that an interrupt takes effect within this time.
_MAX_SLEEP_S = 0.1


@dataclass
class Plan:
    """What a run sends, and when it ends. Give either `clients` or `schedule`."""

    variants: Sequence[Request]
    """They differ only in their bodies."""
    clients: Sequence[Stage] = ()
    """For a closed loop: the number of clients over time. They send the `variants` in turn."""
    schedule: Iterable[tuple[float, Request]] = ()
    """For an open loop: when each request is due, and the request, in order of time."""
    duration_s: float = math.inf
    requests: float = math.inf
    """Sending ends after this many requests or after `duration_s`, whichever comes first."""
    timeout_s: float = 60.0
    """The time limit of each request."""


def generate(plan: Plan, results: Results, on_sample: Callable[[], None] = lambda: None) -> None:
    """Run the plan, and fill in `results`. `on_sample` is called after each new sample.

    The first SIGINT or SIGTERM ends the sending, and the second abandons the requests in flight.
    """

    async def main() -> None:
        async with _create_session() as session:
            await _LoadTest(plan, results, session).run(on_sample)

    uvloop.run(main())


def _create_session() -> aiohttp.ClientSession:
    """A session without limits, cookies, compression or retries of its own."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_S),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        headers={"User-Agent": f"miniserve/{__version__}"},
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        auto_decompress=False,
    )
    # aiohttp would silently send a GET again when its connection breaks, which hides an error and
    # makes the server count two. It has no public switch for that.
    session._retry_connection = False
    return session


def _raise_open_file_limit() -> int:
    """Raise the limit as far as is needed and allowed, and return how many connections fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (MAX_IN_FLIGHT + _SPARE_FILES, _MACOS_MAX_FILES, hard):
        limit = max(soft, wanted)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return max(1, min(MAX_IN_FLIGHT, limit - _SPARE_FILES))
    return max(1, soft - _SPARE_FILES)


class _LoadTest:
    """One run of a plan."""

    def __init__(self, plan: Plan, results: Results, session: aiohttp.ClientSession) -> None:
        self._plan = plan
        self._variants = itertools.cycle(plan.variants)
        self._results = results
        self._session = session
        self._max_in_flight = _raise_open_file_limit()
        self._stopped = False
        """True once the run is interrupted, or has sent its number of requests."""
        self._tasks = asyncio.TaskGroup()
        # Not the event loop's clock, which counts whole milliseconds.
        self._started_at = time.perf_counter()

    async def run(self, on_sample: Callable[[], None]) -> None:
        """Send the load, and take samples until every request has ended."""
        cpu_at_start = time.process_time()
        sending = asyncio.create_task(self._send_all())
        for signum in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(signum, self._on_signal, sending)

        interval_s = _SAMPLE_INTERVAL_S
        if self._plan.duration_s <= _SHORT_RUN_S:
            interval_s = _SHORT_RUN_SAMPLE_INTERVAL_S
        while not sending.done():
            await asyncio.wait([sending], timeout=interval_s)
            samples = self._results.samples
            if not samples or self._now() - samples[-1].time_s > _MIN_SAMPLE_INTERVAL_S:
                self._results.take_sample(self._now())
                on_sample()

        self._results.elapsed_s = self._now()
        self._results.cpu_s = time.process_time() - cpu_at_start
        if not sending.cancelled():
            sending.result()  # Raises the task's exception, if it had one.

    def _now(self) -> float:
        return time.perf_counter() - self._started_at

    def _on_signal(self, sending: asyncio.Task[None]) -> None:
        if self._results.interrupted:
            sending.cancel()
        self._results.interrupted = True
        self._stopped = True

    async def _send_all(self) -> None:
        async with self._tasks:
            if self._plan.clients:
                await self._run_closed_loop()
            else:
                await self._run_open_loop()

    async def _run_closed_loop(self) -> None:
        """Start clients as the level rises. A client ends by itself when the level falls."""
        clients: dict[int, asyncio.Task[None]] = {}
        while not self._stopped:
            now = self._now()
            if now >= self._plan.duration_s:
                return
            count = math.ceil(level_at(self._plan.clients, now))
            if count > self._max_in_flight:
                count = self._max_in_flight
                self._results.add_warning(f"The limit on open files allowed only {count} clients.")
            for index in range(count):
                if index not in clients or clients[index].done():
                    clients[index] = self._tasks.create_task(self._run_client(index))

            due = self._now() + _CLIENT_CHECK_INTERVAL_S
            await asyncio.sleep(_CLIENT_CHECK_INTERVAL_S)
            self._results.lag.add(max(0, self._now() - due))

    async def _run_client(self, index: int) -> None:
        """Send one request after another, while the level is above this client's index."""
        while not self._stopped:
            now = self._now()
            if now >= self._plan.duration_s or index >= level_at(self._plan.clients, now):
                return
            self._count_sent()
            is_answered = await self._send(next(self._variants), since=now)
            if not is_answered:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)

    async def _run_open_loop(self) -> None:
        """Start each request when it is due, without waiting for earlier ones."""
        results = self._results
        end = self._plan.duration_s
        for due, request in self._plan.schedule:
            if due >= end:
                break
            await self._sleep_until(due)
            if results.sent % _REQUESTS_PER_YIELD == 0:
                await asyncio.sleep(0)
            while results.in_flight >= self._max_in_flight and not self._stopped:
                results.add_warning(
                    f"Requests were held back, since {self._max_in_flight} were already in flight."
                )
                await asyncio.sleep(_ROOM_CHECK_INTERVAL_S)
            if self._now() > end + _MAX_OVERRUN_S:
                results.add_warning(
                    f"The requests due after {due:.1f} s were not sent: time had run out."
                )
                return
            if self._stopped:
                return
            self._count_sent()
            self._tasks.create_task(self._send_scheduled(request, due))
        if end < math.inf:
            await self._sleep_until(end)

    async def _sleep_until(self, due: float) -> None:
        """Sleep until just before `due`, because a timer's lateness would count as latency."""
        while not self._stopped:
            remaining_s = due - self._now()
            if remaining_s <= _TIMER_RESOLUTION_S:
                return
            sleep_s = max(remaining_s - _TIMER_RESOLUTION_S / 2, _TIMER_RESOLUTION_S)
            await asyncio.sleep(min(sleep_s, _MAX_SLEEP_S))

    def _count_sent(self) -> None:
        self._results.sent += 1
        if self._results.sent >= self._plan.requests:
            self._stopped = True

    async def _send_scheduled(self, request: Request, due: float) -> None:
        now = self._now()
        self._results.lag.add(max(0, now - due))
        await self._send(request, since=min(due, now))

    async def _send(self, request: Request, since: float) -> bool:
        """Send one request and record its outcome, with its latency counted from `since`.

        Returns True if a whole response arrived, whatever its status.
        """
        results = self._results
        method, url, headers, body = request
        try:
            async with (
                asyncio.timeout(self._plan.timeout_s),
                self._session.request(
                    method, url, headers=headers, data=body, allow_redirects=False
                ) as response,
            ):
                results.statuses[response.status] += 1
                # A stream sends its headers at once, so it is the body's first byte that matters.
                piece = await response.content.readany()
                results.first_byte.add(self._now() - since)
                if response.headers.get("Content-Type", "").startswith("text/event-stream"):
                    results.add_tokens(await self._read_events(response, piece), since)
                while await response.content.readany():
                    pass
        except asyncio.CancelledError:
            results.errors["abandoned"] += 1
            raise
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            results.errors[_error_kind(error)] += 1
            if isinstance(error, TimeoutError):
                # Leaving the slowest requests out would make the percentiles too low.
                results.add_latency(since, self._now() - since)
            return False
        finally:
            results.ended += 1
        results.add_latency(since, self._now() - since)
        if response.status >= 400:
            results.errors[f"HTTP {response.status}"] += 1
        return True

    async def _read_events(self, response: aiohttp.ClientResponse, piece: bytes) -> TokenStream:
        stream = TokenStream()
        while piece:
            stream.feed(piece, self._now())
            piece = await response.content.readany()
        return stream


def _error_kind(error: Exception) -> str:
    """The name under which the report counts a request that got no whole response."""
    match error:
        case TimeoutError():
            return "timeout"
        case aiohttp.ClientSSLError():
            return "TLS failed"
        case aiohttp.ClientConnectorDNSError():
            return "unknown host"
        case OSError(errno=errno.EMFILE | errno.EADDRNOTAVAIL):
            return "generator out of sockets"
        case aiohttp.ClientConnectorError(errno=errno.ECONNREFUSED):
            return "connection refused"
        case aiohttp.ClientConnectorError():
            return "cannot connect"
        case aiohttp.ClientPayloadError():
            return "response cut short"
        case aiohttp.ClientConnectionError() | OSError():
            return "connection lost"
    return "invalid response"
