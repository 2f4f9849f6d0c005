"""`@serve.multiplexed`, which serves many models from one deployment.

Each replica keeps an LRU cache of models, and tells the routers which models it has. A router then
prefers a replica that already has the model that a request asks for.
"""

import asyncio
import contextvars
import functools
import inspect
import logging
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, overload

from miniserve import _context
from miniserve.app.annotations import signature
from miniserve.exceptions import ConfigError

__all__ = ["get_multiplexed_model_id", "multiplexed"]

Loader = TypeVar("Loader", bound=Callable[..., Coroutine[Any, Any, Any]])

_UNLIMITED = -1

log = logging.getLogger("miniserve")

_caches: dict[tuple[Any, ...], "_ModelCache"] = {}
"""By the loader and the id of its `self`. Neither holds its cache, so both can be pickled."""


def get_multiplexed_model_id() -> str:
    """Return the id of the model that the current request asked for, or "" if it named none.

    The id comes from the HTTP header `serve_multiplexed_model_id`, or from
    `handle.options(multiplexed_model_id=...)`. Treat it as input from a client.
    """
    return _context.request.get().model_id


@overload
def multiplexed(func: Loader, max_num_models_per_replica: int = 3) -> Loader: ...
@overload
def multiplexed(*, max_num_models_per_replica: int = 3) -> Callable[[Loader], Loader]: ...
def multiplexed(func: Any = None, max_num_models_per_replica: int = 3) -> Any:
    """Cache the models that an async function or method loads, by their id.

        @serve.multiplexed(max_num_models_per_replica=5)
        async def load(self, model_id: str): ...

        model = await self.load(serve.get_multiplexed_model_id())

    Loads run one at a time, and concurrent calls for one model share a load. When the cache is
    full, the least recently used model is evicted before the next load, and its `__del__` is
    called. With `max_num_models_per_replica=-1`, no model is evicted.

    Raises ConfigError if the limit is invalid, and TypeError if the function is not an `async def`
    of one model id. A call of the decorated function raises ValueError if the id is empty.
    """
    capacity = max_num_models_per_replica
    if type(capacity) is not int or (capacity < 1 and capacity != _UNLIMITED):
        raise ConfigError(
            f"max_num_models_per_replica should be -1 or at least 1, got {capacity!r}."
        )

    def decorate(loader: Any) -> Any:
        is_async = inspect.iscoroutinefunction(loader)
        if not is_async or len(signature(loader).parameters) not in (1, 2):
            raise TypeError(
                f"@serve.multiplexed goes on an `async def` of one model id, got {loader!r}."
            )

        # For a class in `__main__`, `serve.run` stores the bytecode of this function.
        @functools.wraps(loader)
        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await _get_model(loader, capacity, args, kwargs)

        return wrapper

    if func is None:
        return decorate
    return decorate(func)


# Stored pickles call this function: keep its parameters.
async def _get_model(
    loader: Any, capacity: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Answer one call of a decorated loader from its cache."""
    if kwargs or not args:
        args = signature(loader).bind(*args, **kwargs).args
    owner = args[:-1]  # `(self,)` for a method, and empty for a plain function.
    model_id = args[-1] if args else None
    if not isinstance(model_id, str):
        raise TypeError(f"{loader.__qualname__} takes a model id that is a str, got {model_id!r}.")
    if not model_id:
        raise ValueError(
            "The model id is empty. Send the header serve_multiplexed_model_id, or use "
            "handle.options(multiplexed_model_id=...)."
        )
    key = (loader, *map(id, owner))
    if key not in _caches:
        _add_cache(key, capacity, owner)
    return await _caches[key].get(model_id, functools.partial(loader, *args))


def _add_cache(key: tuple[Any, ...], capacity: int, owner: tuple[Any, ...]) -> None:
    """Add a cache that is dropped when its owner is garbage collected."""
    cache = _ModelCache(capacity)
    _caches[key] = cache
    for instance in owner:
        try:
            finalizer = weakref.finalize(instance, _caches.pop, key, None)
        except TypeError:
            cache.pinned_owner = instance
        else:
            finalizer.atexit = False


class _ModelCache:
    """The models of one loader, and the loads that are running or waiting to run."""

    def __init__(self, capacity: int) -> None:
        self.models: OrderedDict[str, Any] = OrderedDict()
        """By model id, with the least recently used first."""
        self.loads: dict[str, asyncio.Task[None]] = {}
        self.pinned_owner: object = None
        """An owner that allows no weak reference. It is kept, or another could reuse its id."""
        self._capacity = capacity
        self._waiters: dict[str, list[asyncio.Future[Any]]] = {}
        self._load_lock = asyncio.Lock()

    async def get(self, model_id: str, load: Callable[[], Awaitable[Any]]) -> Any:
        """Return the model. If it is neither cached nor being loaded, `load` is called for it."""
        if model_id in self.models:
            self.models.move_to_end(model_id)
            return self.models[model_id]
        if asyncio.current_task() in self.loads.values():
            raise RuntimeError(
                f"A loader asked itself for {model_id!r}, but loads run one at a time. "
                "Give the shared model a @serve.multiplexed function of its own."
            )
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.setdefault(model_id, []).append(waiter)
        if model_id not in self.loads:
            self._start_load(model_id, load)
        return await waiter

    def _start_load(self, model_id: str, load: Callable[[], Awaitable[Any]]) -> None:
        # Callers share the load, so it and its handle calls must outlive a caller that leaves.
        shared_request = _context.request.get()._replace(calls=None)
        context = contextvars.copy_context()
        context.run(_context.request.set, shared_request)
        self.loads[model_id] = asyncio.create_task(self._load(model_id, load), context=context)
        _announce_models()

    async def _load(self, model_id: str, load: Callable[[], Awaitable[Any]]) -> None:
        """Load a model unless all its callers have left, and give them the model or the error."""
        waiters = self._waiters[model_id]
        # Waiters are woken before the lock is released, so they run before the next load can evict.
        async with self._load_lock:
            try:
                if all(waiter.done() for waiter in waiters):
                    return
                if len(self.models) == self._capacity:
                    await self._evict()
                self.models[model_id] = await load()
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(self.models[model_id])
            except BaseException as error:
                failure = error
                if not isinstance(error, Exception):
                    # Raised unchanged, it would look like the caller's own cancellation or exit.
                    failure = RuntimeError(f"Loading model {model_id!r} was ended by {error!r}.")
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_exception(failure)
            finally:
                del self._waiters[model_id]
                del self.loads[model_id]
                _announce_models()

    async def _evict(self) -> None:
        """Drop the least recently used model, and call its `__del__` if it has one."""
        model_id, model = self.models.popitem(last=False)
        _announce_models()
        destructor = getattr(model, "__del__", None)
        if destructor is None:
            return
        try:
            if inspect.iscoroutinefunction(destructor):
                await destructor()
            else:
                await asyncio.to_thread(destructor)
        except Exception:
            log.exception("The __del__ of model %r failed", model_id)
        _disable_destructor(model)


def _disable_destructor(model: object) -> None:
    """Keep Python from calling `__del__` a second time when the model is garbage collected.

    Python looks `__del__` up on the class, so the model is given a subclass that overrides it.
    """
    model_class = type(model)
    members = {"__del__": lambda self: None, "__slots__": ()}
    with suppress(Exception):  # Some classes allow no subclass, or no change of `__class__`.
        model.__class__ = type(model_class.__name__, (model_class,), members)


def _announce_models() -> None:
    """Tell the routers which models this replica has. Does nothing outside a replica."""
    if _context.announce_models is None:
        return
    model_ids: set[str] = set()
    # A copy, since the garbage collector may remove a cache during the loop.
    for cache in list(_caches.values()):
        model_ids.update(cache.models)
        # A model that is being loaded counts, or a burst would load it on every replica.
        model_ids.update(cache.loads)
    _context.announce_models(sorted(model_ids))
