import asyncio
import inspect
import subprocess
import sys

import numpy as np
import pytest

from miniserve import _context, metrics
from miniserve.api import batch_queue
from miniserve.api.batch import batch
from miniserve.app.markers import BATCHING
from miniserve.exceptions import MiniserveError

NEVER = 600
pytestmark = pytest.mark.timeout(30)


def outcomes(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


async def settle():
    """Let everything that is ready run, without time passing."""
    for _ in range(20):
        await asyncio.sleep(0)


async def collect(stream):
    return [chunk async for chunk in stream]


def echo(**options):
    """A batched function that gives each caller its item and the whole batch."""

    @batch(**options)
    async def function(items):
        return [(item, items) for item in items]

    return function


async def test_a_full_batch_does_not_sit_out_the_wait_and_a_short_one_does():
    function = echo(max_batch_size=32, batch_wait_timeout_s=NEVER)
    assert await outcomes(*map(function, range(32))) == [(n, [*range(32)]) for n in range(32)]
    function.set_max_batch_size(2)
    function.set_batch_wait_timeout_s(0)
    assert await outcomes(*map(function, "abc")) == [
        ("a", ["a", "b"]),
        ("b", ["a", "b"]),
        ("c", ["c"]),
    ]
    assert function.max_batch_size == 2
    assert inspect.iscoroutinefunction(function)
    (sizes,) = [each for each in metrics.snapshot() if each["name"] == "miniserve_batch_size"]
    assert any(name.endswith("_sum") and value >= 35 for name, _, value in sizes["samples"])


async def waits_for_more_calls(function):
    call = asyncio.ensure_future(function("lone"))
    await settle()
    is_waiting = not call.done()
    call.cancel()
    await settle()
    return is_waiting


def echo_with_long_wait(**options):
    function = echo(max_batch_size=3, **options)
    getattr(function, BATCHING).wait_s = NEVER
    return function


async def test_the_default_wait_is_skipped_only_while_calls_come_one_at_a_time():
    function = echo_with_long_wait()
    assert [await waits_for_more_calls(function) for _ in range(4)] == [True, True, False, False]
    assert await outcomes(*map(function, "ab")) == [("a", ["a", "b"]), ("b", ["a", "b"])]
    assert await waits_for_more_calls(function)


async def test_a_wait_that_the_user_has_set_is_never_skipped():
    set_later = echo()
    set_later.set_batch_wait_timeout_s(NEVER)
    for function in (echo_with_long_wait(batch_wait_timeout_s=0.01), set_later):
        assert all([await waits_for_more_calls(function) for _ in range(5)])


async def test_every_parameter_arrives_as_a_list_however_it_was_passed():
    @batch
    async def add(xs, ys, *, scales=None):
        return (np.array(xs) + ys) * (scales or 1)

    *good, bad = await outcomes(add(1, 2), add(ys=4, xs=3), add(1, 1, scales=10), add(1))
    assert good == [3, 7, 20]
    assert isinstance(bad, TypeError)


async def test_each_instance_has_its_own_batches():
    class Model:
        @batch
        async def __call__(this, items):
            return [(this, items)] * len(items)

    a, b = Model(), Model()
    assert await outcomes(a(1), b(2), a(3)) == [(a, [1, 3]), (b, [2]), (a, [1, 3])]


async def test_an_error_as_one_result_fails_that_caller_alone():
    @batch
    async def check(items):
        return [ValueError(item) if item == 3 else item for item in items]

    one, two, three, four = await outcomes(*map(check, [1, 2, 3, 4]))
    assert (one, two, type(three), four) == (1, 2, ValueError, 4)


@pytest.mark.parametrize(
    ("result", "error"),
    [
        *((shape, MiniserveError) for shape in (None, "ab", {1: 1, 2: 2}, [1], np.array(2))),
        (KeyError("x"), KeyError),
        (asyncio.CancelledError(), MiniserveError),
        (SystemExit(), MiniserveError),
    ],
)
async def test_a_bad_batch_fails_its_callers_and_the_next_one_runs(result, error):
    @batch(max_batch_size=2)
    async def function(items):
        if items == ["good"]:
            return items
        if isinstance(result, BaseException):
            raise result
        return result

    one, two, good = await outcomes(function(1), function(2), function("good"))
    assert (type(one), type(two), good) == (error, error, "good")


async def test_weighted_batches_stay_under_the_cap_and_a_bad_call_fails_alone():
    function = echo(max_batch_size=32, batch_size_fn=sum)
    *good, bad, heavy, last = await outcomes(*map(function, [12] * 10 + ["x", 33, 8]))
    assert [items for _, items in good] == [[12, 12]] * 8 + [[12, 12, 8]] * 2
    assert isinstance(bad, TypeError)
    assert "weighs 33" in str(heavy)
    assert last == (8, [12, 12, 8])


async def test_concurrent_batches_are_capped_and_waiting_calls_fill_the_next():
    started, release = [], asyncio.Event()

    @batch(max_batch_size=2, batch_wait_timeout_s=0, max_concurrent_batches=2)
    async def function(items):
        started.append(items)
        await release.wait()
        return items

    calls = []
    for item in range(4):
        calls.append(asyncio.create_task(function(item)))
        await settle()
    assert started == [[0], [1]]
    release.set()
    assert await outcomes(*calls) == [0, 1, 2, 3]
    assert started == [[0], [1], [2, 3]]


async def test_a_cancelled_caller_is_left_out():
    function = echo(max_batch_size=2, batch_wait_timeout_s=NEVER)
    gone = asyncio.create_task(function("gone"))
    await settle()
    gone.cancel()
    assert await outcomes(function(1), function(2)) == [(1, [1, 2]), (2, [1, 2])]
    await settle()
    assert not function._batching.queues


async def test_a_running_batch_is_cancelled_only_with_its_last_caller():
    release = asyncio.Event()

    @batch(max_batch_size=2)
    async def function(items):
        await (asyncio.Event() if "hang" in items else release).wait()
        return items

    calls = [asyncio.create_task(function(item)) for item in ("hang", "hang", "gone", "stays")]
    for call in calls[:3]:
        await settle()
        call.cancel()
    release.set()
    assert await calls[3] == "stays"


async def test_a_batch_keeps_its_model_id_and_owns_no_callers_calls():
    @batch
    async def function(items):
        request = _context.request.get()
        return [(request.model_id, request.calls, items)] * len(items)

    async def call(model_id, item):
        _context.request.set(_context.RequestContext("id", "/", model_id, set()))
        return await function(item)

    results = await outcomes(call("a", 1), call("b", 2), call("a", 3))
    assert results == [("a", None, [1, 3]), ("b", None, [2]), ("a", None, [1, 3])]


async def test_a_batch_has_one_side_of_a_canary_and_passes_it_on():
    @batch
    async def function(items):
        return [(_context.request.get().pins, items)] * len(items)

    async def call(pins, item):
        _context.request.set(_context.RequestContext(pins=dict(pins)))
        return await function(item)

    old = {"app": (0, False)}
    new = {"app": (7, False)}
    results = await outcomes(call(old, 1), call(new, 2), call(old, 3))
    assert results == [(old, [1, 3]), (new, [2]), (old, [1, 3])]


async def test_each_stream_ends_or_fails_by_itself():
    @batch
    async def count(limits):
        for step in range(3):
            yield [KeyError() if n < 0 else step if step < n else StopIteration for n in limits]

    none, one, bad, three = await outcomes(*(collect(count(n)) for n in (0, 1, -1, 3)))
    assert (none, one, type(bad), three) == ([], [0], KeyError, [0, 1, 2])


async def test_an_unread_stream_pauses_and_an_abandoned_one_is_cleaned_up():
    made, cleaned = [], asyncio.Event()

    @batch
    async def endless(items):
        try:
            while True:
                made.append(1)
                yield items
        finally:
            cleaned.set()

    stream = endless("x")
    assert await anext(stream) == "x"
    for _ in range(100):
        await settle()
    assert len(made) == batch_queue._WINDOW + 1
    await stream.aclose()
    await cleaned.wait()


async def test_a_stalled_reader_fails_rather_than_hold_up_its_batch(monkeypatch):
    monkeypatch.setattr(batch_queue, "_MAX_BEHIND", 300)

    @batch
    async def count(items):
        for step in range(400):
            yield [step] * len(items)

    stalled = count("a")
    assert await outcomes(anext(stalled), collect(count("b"))) == [0, [*range(400)]]
    with pytest.raises(MiniserveError, match="behind"):
        await collect(stalled)


@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_size": 0},
        {"max_batch_size": 1.5},
        {"batch_wait_timeout_s": -1},
        {"max_concurrent_batches": 0},
    ],
)
def test_an_option_out_of_range_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        batch(**options)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="async def"):
        batch(lambda items: items)


SCRIPT = """
import asyncio, sys, cloudpickle
from miniserve.api.batch import batch
from miniserve.api.multiplex import multiplexed

class Model:
    @multiplexed
    async def load(self, name):
        return name.upper()

    @batch
    async def stream(self, names):
        yield [await self.load(name) for name in names]

    async def run(self):
        self.stream.set_max_batch_size(3)
        return [chunk async for chunk in self.stream("a")], self.stream.max_batch_size

asyncio.run(Model().run())
sys.stdout.buffer.write(cloudpickle.dumps(Model))
"""


def test_a_decorated_class_from_a_script_runs_in_another_process():
    pickled = subprocess.check_output([sys.executable, "-c", SCRIPT])
    code = "import asyncio, pickle, sys; print(asyncio.run(pickle.load(sys.stdin.buffer)().run()))"
    assert subprocess.check_output([sys.executable, "-c", code], input=pickled) == b"(['A'], 3)\n"


def spelling(**options):
    """A batched generator that gives each caller its letters, each with the size of the batch."""

    @batch(**options)
    async def function(words):
        for letters in zip(*words, strict=True):
            yield [(letter, len(words)) for letter in letters]

    return function


async def test_streams_that_are_read_in_turn_share_a_batch():
    function = spelling(max_batch_size=2, batch_wait_timeout_s=NEVER)
    first = function("ab")
    second = function("cd")
    assert await collect(first) == [("a", 2), ("b", 2)]
    assert await collect(second) == [("c", 2), ("d", 2)]


async def test_a_stream_that_is_closed_or_dropped_unread_leaves_its_batch():
    function = spelling(max_batch_size=3, batch_wait_timeout_s=NEVER)
    await function("closed").aclose()
    function("dropped")
    await settle()
    assert not function._batching.queues


async def test_a_stream_that_a_thread_opens_joins_a_batch_when_it_is_read():
    stream = await asyncio.to_thread(spelling(), "ab")
    assert await collect(stream) == [("a", 1), ("b", 1)]
