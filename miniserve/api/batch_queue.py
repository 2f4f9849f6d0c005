"""Forms and runs the batches of a function that has `@serve.batch`.

Each decorated function has one `Batching`, which keeps a `_Queue` for each object that the function
is called on. A call joins a `_Batch` in that queue, and waits on its `Call` for its entry of the
result. A batch is due when it is full or its timer has fired, and a due batch starts as soon as
fewer than `max_concurrent_batches` are running. Until then, it accepts the calls that fit.

There is no long-lived task that an error could end. A new call, a timer or the end of a batch
starts the next batch, and a queue exists only while it holds work.

Every batched request passes through this code, so it makes few function calls for each.
"""

import asyncio
import contextvars
import functools
import inspect
from collections import deque
from collections.abc import AsyncGenerator, Callable, Hashable, Iterator, Mapping, Set
from concurrent.futures import Future
from contextlib import AbstractContextManager, aclosing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from miniserve import _context, metrics
from miniserve.app.annotations import signature
from miniserve.app.markers import BATCHING
from miniserve.exceptions import MiniserveError
from miniserve.wire import timings

# Backpressure: a batched generator pauses while every caller has this many unread chunks.
_WINDOW = 256
# One slow caller must not pause the others, so it fails when it has this many unread chunks.
_MAX_BEHIND = 10_000
# A generator ends one caller's stream by giving it one of these classes, or an instance of one.
_STOP_TYPES = (StopIteration, StopAsyncIteration)
# An adaptive wait is skipped once this many calls in a row have each found no other call. The first
# call of a burst is one, and a single call before the burst, such as a warm-up, is another.
_LONE_CALLS_TO_SKIP_WAIT = 3
_BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024)

_thread_work: dict[asyncio.Task[Any] | None, set[Future[Any]]] = {}
"""For the task of each running batch, the unfinished work that it has given to threads."""
_queue_of_cancelled: dict[asyncio.Task[Any], "_Queue"] = {}
"""The tasks of the batches that have lost their last caller, and have not ended yet."""


def abandoned_batches() -> Iterator[tuple[str, list[asyncio.Task[Any]], bool]]:
    """Each function whose concurrent batches are all taken by batches that have no caller left.

    Gives its name, the tasks of those batches, and whether other batches are waiting.
    """
    cancelled = _queue_of_cancelled.copy()
    for queue in set(cancelled.values()):
        tasks = [task for task, its_queue in cancelled.items() if its_queue is queue]
        if len(tasks) >= queue._batching.at_once:
            yield queue._name, tasks, bool(queue._waiting)


def track_batch_thread(work: Future[Any]) -> None:
    """If the current task runs a batch, record that the batch has `work` running in a thread.

    A replica calls this for all work on its loop's default executor, which `asyncio.to_thread`
    uses. A thread cannot be cancelled, so a cancelled batch waits for the recorded work.
    """
    if asyncio._get_running_loop() is None:
        return  # A plain `def` handler has called `run_in_executor` from its own thread.
    unfinished = _thread_work.get(asyncio.current_task())
    if unfinished is not None:
        unfinished.add(work)
        work.add_done_callback(unfinished.discard)


# Stored pickles refer to this class.
class END:
    """The entry that ends a stream. Unlike an instance, a class keeps its identity when pickled."""


class Call:
    """One caller's arguments, and the entries of the result that the caller has not yet taken."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        self.request = _context.request.get()
        self.arrived_at = monotonic()
        self.trace_context = _context.tracer and _context.tracer.current_context()
        self.status = 499
        """How it has ended, as an HTTP status. Until an entry says more, its caller has left."""
        self.entries: deque[Any] = deque()
        self.is_open = True
        """False once the call has been given its last entry, or its caller has left."""
        self.on_take: Callable[[], None] | None = None
        self._entry_added = asyncio.Event()

    @property
    def first_argument(self) -> Any:
        arguments = (*self.args, *self.kwargs.values())
        return next(iter(arguments), None)

    def give(self, entry: Any) -> None:
        """Add a result, a chunk, an exception or `END`. The last two close the call."""
        if not self.is_open:
            return
        self.entries.append(entry)
        self.status = 200
        if entry is END:
            self.is_open = False
        elif isinstance(entry, BaseException):
            self.is_open = False
            self.status = 500
        self._entry_added.set()

    # Stored pickles call this method: keep its name.
    async def take(self) -> Any:
        """Wait for the next entry and return it, or raise it if it is an exception."""
        while not self.entries:
            self._entry_added.clear()
            await self._entry_added.wait()
        entry = self.entries.popleft()
        if self.on_take is not None:
            self.on_take()
        if isinstance(entry, Exception):
            raise entry
        if isinstance(entry, BaseException):
            # Raised unchanged, it would look like this caller's own cancellation or exit.
            raise MiniserveError(f"The batch was ended by {entry!r}.") from entry
        return entry


@dataclass(eq=False)
class _Batch:
    """Calls that run together, as one call of the user's function."""

    key: Hashable
    """What the calls have in common: their model id, their pins, and which arguments they give."""
    request: _context.RequestContext
    """The request context in which the user's function runs. It has its calls' top priority."""
    calls: list[Call] = field(default_factory=list)
    timer: asyncio.TimerHandle | None = None
    due_at: float | None = None
    started_at: float = 0.0
    task: asyncio.Task[None] | None = None
    """None until the batch starts."""
    backlog_shrank: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when a caller takes an entry or leaves, which may let a paused generator continue."""

    def make_due(self) -> None:
        if self.due_at is None:
            self.due_at = monotonic()


# Stored pickles hold instances of this class, call `submit`, and set `max_size` and `wait_s`.
# Keep the names of that method and of all fields.
@dataclass(eq=False)
class Batching:
    """One decorated function, with its options and its queues."""

    function: Callable[..., Any]
    max_size: int
    wait_s: float
    at_once: int
    """`max_concurrent_batches`."""
    size_fn: Callable[[list[Any]], float] | None
    queues: dict[Hashable, "_Queue"] = field(default_factory=dict)
    """A queue for each event loop and each `self` that has work."""
    is_wait_adaptive: bool = False
    """True if the user has not set `batch_wait_timeout_s`. Older pickles lack this and the next."""
    lone_calls: int = 0
    """How many of the latest calls in a row arrived while no other call was open."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to this process: queues, counts and the cached signature."""
        state: dict[str, Any] = vars(self) | {"queues": {}, "lone_calls": 0}
        state.pop("signature", None)
        return state

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return signature(self.function)

    @contextmanager
    def submit(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
        """Add a call to a batch. Leaving the `with` block withdraws the call."""
        # Check the call before it joins a batch, so that a bad call cannot fail the others.
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.function.__qualname__}(): {error}") from None
        positional = bound.args
        owner = positional[:1] if self._is_method_call(positional) else ()
        call = Call(positional[len(owner) :], bound.kwargs)
        size = self.size_of([call])
        if size > self.max_size:
            raise MiniserveError(
                f"This call of {self.function.__qualname__} weighs {size}, which is above "
                f"max_batch_size ({self.max_size}). Split it, or raise the size."
            )

        key = (asyncio.get_running_loop(), *map(id, owner))
        if key not in self.queues:
            self.queues[key] = _Queue(self, key, owner)
        queue = self.queues[key]
        batch = queue.add(call, size)
        try:
            yield call
        finally:
            queue.withdraw(call, batch)

    def next_wait_s(self) -> float:
        """How long a new batch waits. At zero, it still gets the calls of this loop iteration."""
        if self.is_wait_adaptive and self.lone_calls >= _LONE_CALLS_TO_SKIP_WAIT:
            return 0
        return self.wait_s

    def size_of(self, calls: list[Call]) -> float:
        """Return the size that a batch of these calls has, for comparing with `max_size`."""
        if self.size_fn is None:
            return len(calls)
        return self.size_fn([call.first_argument for call in calls])

    def _is_method_call(self, args: tuple[Any, ...]) -> bool:
        """True if the first argument is `self` or `cls`, whatever the parameter is named."""
        first_parameter = next(iter(self.signature.parameters), None)
        if first_parameter in ("self", "cls"):
            return True
        if not args:
            return False
        method = getattr(type(args[0]), self.function.__name__, None)
        return getattr(method, BATCHING, None) is self


class _Queue:
    """The waiting and running batches of one function, for one event loop and one owner.

    `owner` is `(self,)` for a method, and empty for a plain function.
    """

    def __init__(self, batching: Batching, key: Hashable, owner: tuple[Any, ...]) -> None:
        self._batching = batching
        self._key = key
        self._owner = owner
        self._name = batching.function.__qualname__
        self._loop = asyncio.get_running_loop()
        self._waiting: list[_Batch] = []
        """The batches that have not started, oldest first."""
        self._filling: dict[Hashable, _Batch] = {}
        """For each batch key, the waiting batch that a new call tries to join."""
        self._running: set[_Batch] = set()
        self._caller_count = 0

    def add(self, call: Call, size: float) -> _Batch:
        """Put a call of this size in a waiting batch, or in a new one. Return that batch."""
        if self._caller_count:
            self._batching.lone_calls = 0
        else:
            self._batching.lone_calls += 1
        self._caller_count += 1

        request = call.request
        max_size = self._batching.max_size
        # A batch never mixes models or the sides of a canary, and its lists of arguments must all
        # have the same length.
        sides = frozenset(request.pins.items()) if request.pins else None
        key = (request.model_id, sides, len(call.args), frozenset(call.kwargs))

        batch = self._filling.get(key)
        if batch is not None:
            try:
                combined_size = self._batching.size_of([*batch.calls, call])
                fits = combined_size <= max_size
            except Exception:
                fits = False  # `batch_size_fn` accepted the calls apart, so they can run apart.
            if fits:
                size = combined_size
            else:
                batch.make_due()
                batch = None
        if batch is None:
            batch = self._open_batch(key, request)
        elif request.priority > batch.request.priority:
            batch.request = batch.request._replace(priority=request.priority)

        batch.calls.append(call)
        call.on_take = batch.backlog_shrank.set
        if size >= max_size:
            batch.make_due()
        self._start_due_batches()
        return batch

    def withdraw(self, call: Call, batch: _Batch) -> None:
        """Close a call whose caller has finished or was cancelled.

        A batch that loses its last caller is dropped if it is waiting, and cancelled if it runs.
        """
        self._caller_count -= 1
        was_open = call.is_open
        call.is_open = False
        call.entries.clear()
        batch.backlog_shrank.set()
        if batch.task is not None:
            self._record_step(call, batch)
        if batch.task is None:
            batch.calls.remove(call)
            if not batch.calls:
                self._remove_waiting(batch)
                self._start_due_batches()
        elif was_open and not any(other.is_open for other in batch.calls):
            batch.task.cancel()
            _queue_of_cancelled[batch.task] = self

    def _record_step(self, call: Call, batch: _Batch) -> None:
        """Add the fields of `Step` in `wire/timings.py` to the call's request."""
        steps = call.request.steps
        replica = _context.replica
        if steps is None or replica is None or len(steps) >= timings.MAX_STEPS:
            return
        inner = None
        if batch.request.steps:
            inner = timings.pack(batch.started_at, batch.request.steps)
        step = (
            replica.app_name,
            replica.deployment,
            replica.replica_id.unique_id,
            self._name,
            call.arrived_at,
            batch.started_at - call.arrived_at,
            monotonic() - batch.started_at,
            call.status,
            len(batch.calls),
            0,
            inner,
        )
        steps.append(step)

    def _open_batch(self, key: Hashable, request: _context.RequestContext) -> _Batch:
        # This context has no `calls`, so one caller's cancellation spares the batch's handle calls.
        shared_request = _context.RequestContext(
            route_prefix=request.route_prefix,
            model_id=request.model_id,
            pins=dict(request.pins or {}),
            priority=request.priority,
            steps=[],
        )
        batch = _Batch(key, shared_request)
        batch.timer = self._loop.call_later(self._batching.next_wait_s(), self._on_timeout, batch)
        self._filling[key] = batch
        self._waiting.append(batch)
        return batch

    def _on_timeout(self, batch: _Batch) -> None:
        batch.make_due()
        self._start_due_batches()

    def _remove_waiting(self, batch: _Batch) -> None:
        self._waiting.remove(batch)
        if self._filling.get(batch.key) is batch:
            del self._filling[batch.key]
        if batch.timer is not None:
            batch.timer.cancel()

    def _start_due_batches(self) -> None:
        """Start due batches, oldest first, up to the limit. Discard this queue if it is empty."""
        while len(self._running) < self._batching.at_once:
            batch = next((batch for batch in self._waiting if batch.due_at is not None), None)
            if batch is None:
                break
            self._remove_waiting(batch)
            self._running.add(batch)
            batch.started_at = monotonic()
            # An empty context, so that the batch sees no context variable of any one caller.
            context = contextvars.Context()
            ids = [call.request.request_id for call in batch.calls]
            context.run(_context.request.set, batch.request._replace(batched_ids=ids))
            batch.task = self._loop.create_task(self._run(batch), context=context)
            batch.task.add_done_callback(functools.partial(self._on_batch_done, batch))
        if not self._waiting and not self._running:
            del self._batching.queues[self._key]

    def _on_batch_done(self, batch: _Batch, task: asyncio.Task[None]) -> None:
        if task.cancelled():
            # `_run` catches cancellation, so it never began, and no caller has been told.
            for call in batch.calls:
                call.give(asyncio.CancelledError())
        if _queue_of_cancelled.pop(task, None) is None:
            self._announce(batch)
        self._running.remove(batch)
        self._start_due_batches()

    def _announce(self, batch: _Batch) -> None:
        """Report a batch that has run to its end. Waiting to fill it is not counted as a wait."""
        if _context.announce_batch is None or batch.due_at is None or not batch.calls:
            return
        seconds = monotonic() - batch.started_at
        wait_s = batch.started_at - batch.due_at
        size = len(batch.calls)
        _context.announce_batch(self._name, size, seconds, wait_s, self._batching.at_once)

    async def _run(self, batch: _Batch) -> None:
        """Call the user's function, and give each caller its entry or the exception."""
        batch.calls = [call for call in batch.calls if call.is_open]
        calls = batch.calls
        thread_work: set[Future[Any]] = set()
        _thread_work[batch.task] = thread_work
        try:
            _batch_size_histogram().observe(len(calls), {"function": self._name})
            span: AbstractContextManager[object] = nullcontext()
            if _context.tracer is not None:
                contexts = [call.trace_context for call in calls]
                span = _context.tracer.batch_span(self._name, contexts)
            with span:
                await self._call_function(batch)
        except BaseException as error:  # Raised in each caller, who would otherwise wait for ever.
            for call in calls:
                call.give(error)
            if isinstance(error, asyncio.CancelledError):
                # Its threads are still running, and the next batch must not run beside them.
                for work in thread_work.copy():
                    with suppress(BaseException):
                        await asyncio.wrap_future(work)
        finally:
            del _thread_work[batch.task]

    async def _call_function(self, batch: _Batch) -> None:
        calls = batch.calls
        # Transpose: from the arguments of each call, to a list for each parameter.
        args = map(list, zip(*[call.args for call in calls], strict=True))
        kwargs = {}
        for name in calls[0].kwargs:
            kwargs[name] = [call.kwargs[name] for call in calls]
        result = self._batching.function(*self._owner, *args, **kwargs)
        if inspect.isasyncgen(result):
            await self._stream(batch, result)
        else:
            for call, entry in self._pair_with_calls(await result, calls):
                call.give(entry)
                call.is_open = False

    async def _stream(self, batch: _Batch, generator: AsyncGenerator[Any, Any]) -> None:
        """Give each caller its chunks, until the generator ends or every call is closed."""
        async with aclosing(generator):
            async for step in generator:
                for call, entry in self._pair_with_calls(step, batch.calls):
                    entry_type = entry if isinstance(entry, type) else type(entry)
                    if entry_type in _STOP_TYPES:
                        call.give(END)
                    elif len(call.entries) >= _MAX_BEHIND:
                        message = f"This caller fell {_MAX_BEHIND:,} chunks behind its batch."
                        call.give(MiniserveError(message))
                    else:
                        call.give(entry)
                await asyncio.sleep(0)  # A generator that never awaits would starve its readers.

                # Pause until the fastest caller is within the window.
                while True:
                    backlogs = [len(call.entries) for call in batch.calls if call.is_open]
                    if not backlogs:
                        return
                    if min(backlogs) < _WINDOW:
                        break
                    batch.backlog_shrank.clear()
                    await batch.backlog_shrank.wait()
        for call in batch.calls:
            call.give(END)

    def _pair_with_calls(self, result: Any, calls: list[Call]) -> Iterator[tuple[Call, Any]]:
        """Pair each call with its entry of `result`, which may be a list, an array or the like."""
        is_list_like = (
            hasattr(result, "__len__")
            and not isinstance(result, str | bytes | Mapping | Set)
            and getattr(result, "ndim", None) != 0  # A 0-d array has `__len__`, but it raises.
        )
        if is_list_like:
            entries = list(result)
            if len(entries) == len(calls):
                return zip(calls, entries, strict=True)
            got = f"{len(entries)} entries"
        else:
            got = type(result).__name__
        raise MiniserveError(
            f"{self._name} should give a list with one entry for each of its {len(calls)} "
            f"callers, but gave {got}."
        )


@functools.cache
def _batch_size_histogram() -> metrics.Histogram:
    """Made on first use, because making a metric imports prometheus_client."""
    return metrics.Histogram(
        "miniserve_batch_size", "Calls in a batch.", _BATCH_SIZE_BUCKETS, tag_keys=("function",)
    )
