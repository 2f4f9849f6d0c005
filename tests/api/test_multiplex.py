import asyncio
import gc
import weakref

import pytest

from miniserve import _context
from miniserve.api import multiplex
from miniserve.api.multiplex import get_multiplexed_model_id, multiplexed

pytestmark = pytest.mark.timeout(30)


class Model:
    def __init__(self, name, events):
        self.name, self.events = name, events

    def __del__(self):
        self.events.append(f"-{self.name}")


class Host:
    def __init__(self):
        self.events, self.gate = [], asyncio.Event()
        self.gate.set()

    @multiplexed(max_num_models_per_replica=2)
    async def load(self, name):
        self.events.append(f"+{name}")
        await self.gate.wait()
        if name == "bad":
            raise KeyError(name)
        return Model(name, self.events)


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_the_model_used_longest_ago_is_destroyed_once_before_the_next_load(monkeypatch):
    announced, host = [], Host()
    monkeypatch.setattr(multiplex, "_caches", {})
    monkeypatch.setattr(_context, "announce_models", announced.append)
    assert [(await host.load(name)).name for name in "abac"] == [*"abac"]
    gc.collect()
    assert host.events == ["+a", "+b", "-b", "+c"]
    assert announced[-1] == ["a", "c"]


async def test_loads_are_shared_and_run_one_at_a_time():
    host = Host()
    host.gate.clear()
    calls = asyncio.gather(*map(host.load, "aab"))
    await settle()
    assert host.events == ["+a"]
    host.gate.set()
    first, second, other = await calls
    assert (first is second, other.name) == (True, "b")


async def test_a_caller_that_leaves_wastes_no_load_and_starts_none():
    host = Host()
    host.gate.clear()
    first, second, queued = (asyncio.create_task(host.load(name)) for name in "aab")
    await settle()
    first.cancel()
    queued.cancel()
    host.gate.set()
    assert (await second).name == "a"
    await host.load("c")
    assert host.events == ["+a", "+c"]


async def test_a_failed_load_reaches_its_callers_and_is_tried_again():
    host = Host()
    for _ in range(2):
        errors = await asyncio.gather(host.load("bad"), host.load("bad"), return_exceptions=True)
        assert [*map(type, errors)] == [KeyError, KeyError]
    assert host.events == ["+bad", "+bad"]


async def test_a_load_sees_the_model_id_but_owns_no_callers_calls():
    @multiplexed
    async def load(name):
        return get_multiplexed_model_id(), _context.request.get().calls

    assert get_multiplexed_model_id() == ""
    _context.request.set(_context.RequestContext(model_id="a", calls=set()))
    assert await load(name="a") == ("a", None)


async def test_an_instance_has_its_own_models_and_takes_them_along():
    one, other = Host(), Host()
    model = weakref.ref(await one.load("a"))
    assert await other.load("a") is not model()
    del one
    await settle()
    gc.collect()
    assert model() is None


async def test_misuse_is_refused():
    with pytest.raises(ValueError, match="serve_multiplexed_model_id"):
        await Host().load("")
    with pytest.raises(TypeError, match="str"):
        await Host().load(3)
    with pytest.raises(ValueError, match="at least 1"):
        multiplexed(max_num_models_per_replica=0)
    with pytest.raises(TypeError, match="async def"):
        multiplexed(lambda name: name)


async def test_a_loader_that_asks_itself_fails_and_blocks_no_later_load():
    @multiplexed(max_num_models_per_replica=2)
    async def load(name):
        return await load("base") if name == "adapter" else name

    with pytest.raises(RuntimeError, match="A loader asked itself for 'base'"):
        await load("adapter")
    assert await load("base") == "base"
