"""The router that this process's handles use.

A replica runs its router on its own event loop, and registers it with `use`. Any other process,
such as a script or a notebook, gets a router on a background thread at its first call.
"""

import os
import threading
from concurrent.futures import Future
from typing import NamedTuple

import anyio

from miniserve.instance.client import Client
from miniserve.routing.router import Router
from miniserve.spec import HEAD_NODE
from miniserve.wire.auth import Credentials
from miniserve.wire.event_loop import run

# How long `close` waits for the thread. It is a daemon, so one that is stuck cannot block an exit.
_STOP_TIMEOUT_S = 5


class _Background(NamedTuple):
    """The thread that runs the router, and the scope that stops it."""

    thread: threading.Thread
    cancel_scope: anyio.CancelScope


_router: Router | None = None
_background: _Background | None = None
_lock = threading.Lock()


def router() -> Router:
    """Return this process's router. Starts one if there is none, or if its instance has ended."""
    if _router is None or (_background is not None and _router.is_stale):
        with _lock:
            if _router is None or _router.is_stale:  # Another thread may have started one.
                client = Client.require()
                close()
                _start_in_background(client)
    assert _router is not None
    return _router


def use(replica_router: Router | None) -> None:
    """Make handles use the router that this replica runs."""
    global _router
    _router = replica_router


def close() -> None:
    """Stop the background router, which fails its calls. The next call starts a new one."""
    global _router, _background
    if _router is not None and _background is not None:
        _router.loop.call_soon_threadsafe(_background.cancel_scope.cancel)
        _background.thread.join(_STOP_TIMEOUT_S)
        _router = None
        _background = None


def _start_in_background(client: Client) -> None:
    global _router, _background
    started: Future[tuple[Router, anyio.CancelScope]] = Future()

    async def run_router() -> None:
        new_router = _make_router(client)
        with anyio.CancelScope() as cancel_scope:
            started.set_result((new_router, cancel_scope))
            await new_router.run()

    thread = threading.Thread(target=run, args=(run_router(),), name="miniserve", daemon=True)
    thread.start()
    _router, cancel_scope = started.result()
    _background = _Background(thread, cancel_scope)


def _make_router(client: Client) -> Router:
    credentials = Credentials(client.token, tls_ca=client.tls_ca)
    if client.socket:  # This process is on the head's machine.
        return Router(client.socket, credentials, HEAD_NODE)
    return Router((client.host, client.port), credentials, node_id="")


def _reset_after_fork() -> None:
    """A forked child has none of its parent's threads, and may have inherited a held lock."""
    global _router, _background, _lock
    _router = None
    _background = None
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_reset_after_fork)
