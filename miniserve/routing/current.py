"""The router that this process's handles use. Outside a replica it runs on its own thread."""

import os
import threading
from concurrent.futures import Future

import anyio

from miniserve.instance.client import Client
from miniserve.routing.router import Router
from miniserve.spec import HEAD_NODE
from miniserve.wire.auth import Credentials
from miniserve.wire.event_loop import run

_router: Router | None = None
_background: tuple[threading.Thread, anyio.CancelScope] | None = None
_lock = threading.Lock()


def router() -> Router:
    if _router is None or (_background and _router.is_stale):
        with _lock:
            if _router is None or _router.is_stale:
                _replace(Client.require())
    assert _router is not None
    return _router


def use(own: Router) -> None:
    """In a replica, whose router shares its loop."""
    global _router
    _router = own


def close() -> None:
    """Fail what is unfinished. The next call looks for an instance afresh."""
    global _router, _background
    if _router and _background:
        thread, scope = _background
        _router.loop.call_soon_threadsafe(scope.cancel)
        thread.join(5)
        _router = _background = None


def _replace(client: Client) -> None:
    global _router, _background
    close()
    started: Future[tuple[Router, anyio.CancelScope]] = Future()
    credentials = Credentials(client.token, tls_ca=client.tls_ca)

    async def route() -> None:
        if client.socket:
            own = Router(client.socket, credentials, HEAD_NODE)
        else:
            own = Router((client.host, client.port), credentials, "")
        with anyio.CancelScope() as scope:
            started.set_result((own, scope))
            await own.run()

    thread = threading.Thread(target=run, args=(route(),), name="miniserve", daemon=True)
    thread.start()
    _router, scope = started.result()
    _background = thread, scope


def _forget_after_fork() -> None:
    global _router, _background, _lock
    _router, _background, _lock = None, None, threading.Lock()


os.register_at_fork(after_in_child=_forget_after_fork)
