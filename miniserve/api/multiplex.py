"""`@serve.multiplexed`: a replica keeps the models that it used last, and routers learn which."""

import asyncio
import contextvars
import functools
import inspect
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar, overload

from miniserve import _context
from miniserve.exceptions import ConfigError

__all__ = ["get_multiplexed_model_id", "multiplexed"]

Loader = TypeVar("Loader", bound=Callable[..., Coroutine[Any, Any, Any]])

log = logging.getLogger("miniserve")
# By loader and instance. Kept out of both, so that they can still be pickled.
_caches: dict[tuple[Any, ...], "_Cache"] = {}


def get_multiplexed_model_id() -> str:
    """The model that this request asked for, by header or by handle option, or else ""."""
    return _context.request.get().model_id


@overload
def multiplexed(func: Loader, max_num_models_per_replica: int = 3) -> Loader: ...
@overload
def multiplexed(*, max_num_models_per_replica: int = 3) -> Callable[[Loader], Loader]: ...
def multiplexed(func: Any = None, max_num_models_per_replica: int = 3) -> Any:
    """Cache what an async function or method loads for a model id.

    Loads run one at a time. A full cache first drops the model that was used longest ago, and
    calls its `__del__`. -1 keeps every model.
    """
    most = max_num_models_per_replica
    if type(most) is not int or (most < 1 and most != -1):
        raise ConfigError(f"max_num_models_per_replica should be -1 or at least 1, got {most!r}.")

    def decorate(loader: Any) -> Any:
        is_async = inspect.iscoroutinefunction(loader)
        if not is_async or len(inspect.signature(loader).parameters) not in (1, 2):
            raise TypeError(
                f"@serve.multiplexed goes on an `async def` of one model id, got {loader!r}."
            )

        @functools.wraps(loader)
        async def get(*args: Any, **kwargs: Any) -> Any:
            return await _get(loader, most, args, kwargs)

        return get

    return decorate if func is None else decorate(func)


async def _get(loader: Any, most: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if kwargs or not args:
        args = inspect.signature(loader).bind(*args, **kwargs).args
    *owner, model_id = args or (None,)
    if not isinstance(model_id, str):
        raise TypeError(f"{loader.__qualname__} takes a model id that is a str, got {model_id!r}.")
    if not model_id:
        raise ValueError(
            "The model id is empty. Send the header serve_multiplexed_model_id, or use "
            "handle.options(multiplexed_model_id=...)."
        )
    key = (loader, *map(id, owner))
    if key not in _caches:
        _caches[key] = _Cache(most)
        for instance in owner:
            try:
                weakref.finalize(instance, _caches.pop, key, None).atexit = False
            except TypeError:
                _caches[key].pinned = instance  # Or another object could take over its id.
    return await _caches[key].get(model_id, functools.partial(loader, *args))


class _Cache:
    def __init__(self, most: int) -> None:
        self.most = most
        self.pinned: object = None
        self.models: OrderedDict[str, Any] = OrderedDict()
        self.waiters: dict[str, list[asyncio.Future[Any]]] = {}
        self.loads: dict[str, asyncio.Task[None]] = {}
        self.turn = asyncio.Lock()

    async def get(self, model_id: str, load: Callable[[], Any]) -> Any:
        if model_id in self.models:
            self.models.move_to_end(model_id)
            return self.models[model_id]
        if asyncio.current_task() in self.loads.values():
            raise RuntimeError(
                f"A loader asked itself for {model_id!r}, but loads run one at a time. "
                "Give the shared model a @serve.multiplexed function of its own."
            )
        waiter = asyncio.get_running_loop().create_future()
        self.waiters.setdefault(model_id, []).append(waiter)
        if model_id not in self.loads:
            # A load is no one caller's: it and its handle calls outlive a caller that leaves.
            context = contextvars.copy_context()
            context.run(_context.request.set, _context.request.get()._replace(calls=None))
            self.loads[model_id] = asyncio.create_task(self._load(model_id, load), context=context)
            _announce()
        return await waiter

    async def _load(self, model_id: str, load: Callable[[], Any]) -> None:
        waiters = self.waiters[model_id]
        # Waiters wake before the turn passes on, so the next load cannot evict ahead of them.
        async with self.turn:
            try:
                if not all(waiter.done() for waiter in waiters):
                    if len(self.models) == self.most:
                        await self._evict()
                    self.models[model_id] = await load()
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_result(self.models[model_id])
            except BaseException as error:
                ended = RuntimeError(f"Loading model {model_id!r} was ended by {error!r}.")
                for waiter in waiters:
                    if not waiter.done():
                        waiter.set_exception(error if isinstance(error, Exception) else ended)
            finally:
                del self.waiters[model_id], self.loads[model_id]
                _announce()

    async def _evict(self) -> None:
        model_id, model = self.models.popitem(last=False)
        _announce()
        if (destructor := getattr(model, "__del__", None)) is None:
            return
        try:
            is_async = inspect.iscoroutinefunction(destructor)
            await (destructor() if is_async else asyncio.to_thread(destructor))
        except Exception:
            log.exception("The __del__ of model %r failed", model_id)
        # Python would call it a second time when the last reference goes.
        with suppress(Exception):
            spent = {"__del__": lambda _: None, "__slots__": ()}
            model.__class__ = type(type(model).__name__, (type(model),), spent)


def _announce() -> None:
    if _context.announce_models:
        # A model that is being loaded counts, or a burst would load it on every replica.
        held = {name for cache in [*_caches.values()] for name in (*cache.models, *cache.loads)}
        _context.announce_models(sorted(held))
