"""The template of a model, in which one deployment's constructor has run.

The constructor runs as it does in a replica: on an event loop, and with handles that work. That
loop and its router are then closed, since a fork could not use them. Each replica makes its own.
"""

import asyncio
import atexit
import contextvars
import gc
import socket
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import anyio
import uvloop

from miniserve import _context
from miniserve.app.tracebacks import user_traceback
from miniserve.instance import child
from miniserve.replica import exiting
from miniserve.replica import main as replica
from miniserve.replica.loading import Loader
from miniserve.replica.user import UserObject
from miniserve.routing import current
from miniserve.warm import forks, hazards, remedies
from miniserve.warm.hazards import Hazards
from miniserve.warm.randomness import Randomness
from miniserve.wire import event_loop
from miniserve.wire.messages import (
    FAILED_CLEAN_UP_S,
    StartReplica,
    TemplateReady,
    TemplateRefused,
)
from miniserve.worker.fork_protocol import ForkRequest

_ADVICE = "Move the code that does this into an `after_fork(self)` method"
_CUDA_ADVICE = (
    "Load the model on the CPU, and move it to the GPU in an `after_fork(self)` method. Even "
    "`torch.cuda.is_available()` belongs there"
)
# The timers of these packages belong to the router, or to a task, which is reported by itself.
_OWN_PACKAGES = ("miniserve", "asyncio", "anyio")

_constructed: tuple[UserObject, contextvars.Context]
"""What each fork inherits."""


class _Loop(uvloop.Loop):
    """Remembers the timers that the user's code sets, which uvloop cannot list."""

    def __init__(self) -> None:
        super().__init__()
        self.timers: list[asyncio.TimerHandle] = []

    def call_later(  # type: ignore[override]
        self, delay: float, callback: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        timer = super().call_later(delay, callback, *args, **kwargs)
        package, _, _ = str(getattr(callback, "__module__", "asyncio")).partition(".")
        if package not in (*_OWN_PACKAGES, "None"):
            self.timers.append(timer)
        return timer


def main(parent: socket.socket, requests: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    replica.set_up_process(launch)
    uvloop.new_event_loop().close()  # The first loop opens a pipe, which libuv renews in a fork.
    process_hazards = Hazards()
    randomness = Randomness()
    try:
        with randomness.watch():
            left = _load_and_construct(parent, launch)
    except BaseException as error:
        _give_up(parent, TemplateRefused(error=user_traceback(error)))

    remedies.after_constructor()
    gc.collect()
    left += process_hazards.find()
    process_hazards.stop()
    if left:
        advice = _CUDA_ADVICE if "CUDA initialised" in left else _ADVICE
        reason = f"the import or the constructor leaves {', '.join(left)}. {advice}"
        # The downloader of the Hugging Face hub leaves threads, and runs only the first time.
        _give_up(parent, TemplateRefused(reason=reason, may_pass="hf_xet" in sys.modules))

    exiting.flush_files()  # Otherwise each replica would write the buffers again.
    randomness.prepare()

    def prepare_child(request: ForkRequest) -> None:
        hazards.separate_read_positions()
        randomness.renew()
        remedies.in_fork()
        atexit.register(gc.unfreeze)  # So that the exit finds the constructor's objects.

    child.send_now(parent, TemplateReady())
    forks.serve(parent, requests, find_obstacle=lambda: None, prepare_child=prepare_child)


def _give_up(parent: socket.socket, refusal: TemplateRefused) -> NoReturn:
    child.send_now(parent, refusal)
    exiting.exit_process(1, deadline=time.monotonic() + FAILED_CLEAN_UP_S)


def _load_and_construct(parent: socket.socket, launch: child.Launch) -> list[str]:
    """Return the hazards that involve the event loop."""
    loader = Loader(parent, launch)
    loader.load()
    remedies.before_constructor()
    event_loop.allow_anyio_in_callbacks()
    loop = _Loop()
    asyncio.set_event_loop(loop)
    try:
        left = loop.run_until_complete(_construct(loader, launch, loop))
    finally:
        asyncio.set_event_loop(None)
        current.use(None)
        loop.close()  # This also tells the default executor's threads to end.

    closed_loop = weakref.ref(loop)
    del loop
    gc.collect()
    if not left and closed_loop() is not None:
        left.append("an object that is bound to the event loop, such as a client session")
    return left


async def _construct(loader: Loader, launch: child.Launch, loop: _Loop) -> list[str]:
    global _constructed
    assert isinstance(launch.task, StartReplica)
    failure = None
    async with anyio.create_task_group() as tasks:
        replica.connect_to_instance(launch.settings, replica.own_side_of(launch.task), tasks)
        user = loader.new_user_object()
        try:
            await loader.construct(user)
        except BaseException as error:  # The task group would wrap it.
            failure = error
        tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure
    _constructed = user, contextvars.copy_context()

    await anyio.sleep(0)  # Lets the router's links close.
    left = [
        f"the task {getattr(task.get_coro(), '__qualname__', task.get_name())}"
        for task in asyncio.all_tasks() - {asyncio.current_task()}
    ]
    if any(not timer.cancelled() and timer.when() > loop.time() for timer in loop.timers):
        left.append("a timer on the event loop")
    loop.timers.clear()
    return left


def run_replica(parent: socket.socket) -> NoReturn:
    """The entry point of each fork."""
    launch = child.start_up(parent)
    assert isinstance(launch.task, StartReplica)
    # The constructor may have kept the context, so it is changed in place.
    _context.get_replica_context().replica_id = _context.ReplicaID(launch.task.replica_id)
    user, context = _constructed
    context.run(replica.serve, parent, launch, Loader(parent, launch, constructed=user))
    raise AssertionError("a replica ends its process")
