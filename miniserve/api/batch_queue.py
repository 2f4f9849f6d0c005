"""Forms and runs batches.

There is no long-lived task that an error could end: an arrival, a timer or the end of a batch
starts the next one, and a queue exists only while it holds work.
"""

import asyncio
import contextvars
import functools
import inspect
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from concurrent.futures import Future
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from miniserve import _context, metrics
from miniserve.exceptions import MiniserveError

# A stream pauses while every reader is this many chunks behind.
_WINDOW = 256
# One reader cannot hold up the rest, so it fails when it is this far behind.
_MAX_BEHIND = 10_000
_STOPS = (StopIteration, StopAsyncIteration)


_thread_work: dict[asyncio.Task[Any] | None, set[Future[Any]]] = {}
"""For the task of each running batch, the unfinished work that it has given to threads."""


def track_batch_thread(work: Future[Any]) -> None:
    """If the current task runs a batch, record that the batch has `work` running in a thread.

    A replica calls this for all work on its loop's default executor, which `asyncio.to_thread`
    uses. A thread cannot be cancelled, so a cancelled batch waits for the recorded work.
    """
    unfinished = _thread_work.get(asyncio.current_task())
    if unfinished is not None:
        unfinished.add(work)
        work.add_done_callback(unfinished.discard)


class END:
    """Ends a stream. A class, so that it is still itself inside a function that was pickled."""


class Call:
    """One caller's arguments, and what the batch has given it so far."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.entries: deque[Any] = deque()
        self.is_open = True
        self.given = asyncio.Event()
        self.on_take: Callable[[], None] = lambda: None

    @property
    def first(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)

    def give(self, entry: Any) -> None:
        if self.is_open:
            self.entries.append(entry)
            self.is_open = entry is not END and not isinstance(entry, BaseException)
            self.given.set()

    async def take(self) -> Any:
        while not self.entries:
            self.given.clear()
            await self.given.wait()
        entry = self.entries.popleft()
        self.on_take()
        if isinstance(entry, Exception):
            raise entry
        if isinstance(entry, BaseException):
            # As it is, it would pass for this caller's own cancellation or exit.
            raise MiniserveError(f"The batch was ended by {entry!r}.") from entry
        return entry


@dataclass(eq=False)
class _Batch:
    key: Hashable
    request: _context.RequestContext
    calls: list[Call] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None
    is_due: bool = False
    task: asyncio.Task[None] | None = None
    taken: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class Batching:
    """One decorated function: its settings, and a queue for each instance that has work."""

    function: Callable[..., Any]
    max_size: int
    wait_s: float
    at_once: int
    size_fn: Callable[[list[Any]], float] | None
    queues: dict[Hashable, "_Queue"] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "signature"}
        return state | {"queues": {}}

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @contextmanager
    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
        """Put a call in a batch. Leaving the block withdraws it."""
        # Whatever can fail on this call alone does so here, before it has company.
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.function.__qualname__}(): {error}") from None
        owner = bound.args[:1] if self._is_method(bound.args) else ()
        call = Call(bound.args[len(owner) :], bound.kwargs)
        if (weight := self.weigh([call])) > self.max_size:
            raise MiniserveError(
                f"This call of {self.function.__qualname__} weighs {weight}, which is above "
                f"max_batch_size ({self.max_size}). Split it, or raise the size."
            )
        key = (asyncio.get_running_loop(), *map(id, owner))
        if key not in self.queues:
            self.queues[key] = _Queue(self, key, owner)
        queue = self.queues[key]
        batch = queue.add(call, weight)
        try:
            yield call
        finally:
            queue.withdraw(call, batch)

    def weigh(self, calls: list[Call]) -> float:
        return self.size_fn([call.first for call in calls]) if self.size_fn else len(calls)

    def _is_method(self, args: tuple[Any, ...]) -> bool:
        if next(iter(self.signature.parameters), None) in ("self", "cls"):
            return True
        found = getattr(type(args[0]), self.function.__name__, None) if args else None
        return getattr(found, "_batching", None) is self


class _Queue:
    def __init__(self, batching: Batching, key: Hashable, owner: tuple[Any, ...]) -> None:
        self.batching, self.key, self.owner = batching, key, owner
        self.name = batching.function.__qualname__
        self.loop = asyncio.get_running_loop()
        self.filling: dict[Hashable, _Batch] = {}
        self.waiting: list[_Batch] = []
        self.running: set[_Batch] = set()

    def add(self, call: Call, weight: float) -> _Batch:
        request, most = _context.request.get(), self.batching.max_size
        # Calls that give different arguments cannot make lists of one length.
        key = (request.model_id, len(call.args), frozenset(call.kwargs))
        if batch := self.filling.get(key):
            try:
                together = self.batching.weigh([*batch.calls, call])
                fits = together <= most
            except Exception:
                fits = False  # Each could be weighed alone, so each can run apart.
            if fits:
                weight = together
            else:
                batch.is_due, batch = True, None
        if batch is None:
            # The batch is no one caller's: its handle calls must outlive any of them.
            own = _context.RequestContext(route=request.route, model_id=request.model_id)
            batch = self.filling[key] = _Batch(key, own)
            batch.timer = self.loop.call_later(self.batching.wait_s, self._expire, batch)
            self.waiting.append(batch)
        batch.calls.append(call)
        call.on_take = batch.taken.set
        batch.is_due = batch.is_due or bool(weight >= most)
        self._start_due()
        return batch

    def withdraw(self, call: Call, batch: _Batch) -> None:
        was_open, call.is_open = call.is_open, False
        call.entries.clear()
        batch.taken.set()
        if batch.task is None:
            batch.calls.remove(call)
            if not batch.calls:
                self._unlist(batch)
                self._start_due()
        elif was_open and not any(other.is_open for other in batch.calls):
            batch.task.cancel()

    def _expire(self, batch: _Batch) -> None:
        batch.is_due = True
        self._start_due()

    def _unlist(self, batch: _Batch) -> None:
        self.waiting.remove(batch)
        if self.filling.get(batch.key) is batch:
            del self.filling[batch.key]
        if batch.timer:
            batch.timer.cancel()

    def _start_due(self) -> None:
        while len(self.running) < self.batching.at_once:
            if (batch := next((batch for batch in self.waiting if batch.is_due), None)) is None:
                break
            self._unlist(batch)
            self.running.add(batch)
            context = contextvars.Context()
            context.run(_context.request.set, batch.request)
            batch.task = self.loop.create_task(self._run(batch), context=context)
            batch.task.add_done_callback(functools.partial(self._ended, batch))
        if not self.waiting and not self.running:
            del self.batching.queues[self.key]

    def _ended(self, batch: _Batch, task: asyncio.Task[None]) -> None:
        if task.cancelled():  # Before its first step, so `_run` told nobody.
            for call in batch.calls:
                call.give(asyncio.CancelledError())
        self.running.remove(batch)
        self._start_due()

    async def _run(self, batch: _Batch) -> None:
        calls = batch.calls = [call for call in batch.calls if call.is_open]
        threads = _thread_work[batch.task] = set()
        try:
            _sizes().observe(len(calls), {"function": self.name})
            args = map(list, zip(*(call.args for call in calls), strict=True))
            kwargs = {key: [call.kwargs[key] for call in calls] for key in calls[0].kwargs}
            result = self.batching.function(*self.owner, *args, **kwargs)
            if inspect.isasyncgen(result):
                await self._stream(batch, result)
            else:
                for call, entry in self._paired(calls, await result):
                    call.give(entry)
                    call.is_open = False
        except BaseException as error:  # Raised in each caller, who would otherwise wait for ever.
            for call in calls:
                call.give(error)
            # Cancelling did not stop its threads, and the next batch must not run beside them.
            for work in [*threads] if isinstance(error, asyncio.CancelledError) else ():
                with suppress(BaseException):
                    await asyncio.wrap_future(work)
        finally:
            del _thread_work[batch.task]

    async def _stream(self, batch: _Batch, chunks: Any) -> None:
        async with aclosing(chunks):
            async for entries in chunks:
                for call, entry in self._paired(batch.calls, entries):
                    if (entry if isinstance(entry, type) else type(entry)) in _STOPS:
                        entry = END
                    elif len(call.entries) >= _MAX_BEHIND:
                        entry = MiniserveError(
                            f"This caller fell {_MAX_BEHIND:,} chunks behind its batch."
                        )
                    call.give(entry)
                await asyncio.sleep(0)  # A generator that never awaits would starve its readers.
                while behind := [len(call.entries) for call in batch.calls if call.is_open]:
                    if min(behind) < _WINDOW:
                        break
                    batch.taken.clear()
                    await batch.taken.wait()
                else:
                    return
        for call in batch.calls:
            call.give(END)

    def _paired(self, calls: list[Call], result: Any) -> list[tuple[Call, Any]]:
        is_list = hasattr(result, "__len__") and not isinstance(result, str | bytes | Mapping | Set)
        entries = list(result) if is_list and getattr(result, "ndim", None) != 0 else None
        if entries is None or len(entries) != len(calls):
            got = type(result).__name__ if entries is None else f"{len(entries)} entries"
            raise MiniserveError(
                f"{self.name} should give a list with one entry for each of its {len(calls)} "
                f"callers, but gave {got}."
            )
        return list(zip(calls, entries, strict=True))


@functools.cache
def _sizes() -> metrics.Histogram:
    boundaries = [2**power for power in range(11)]
    return metrics.Histogram("miniserve_batch_size", "Calls in a batch.", boundaries, ("function",))
