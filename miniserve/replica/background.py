"""Runs the background task of a Starlette response whose client left before the response's end.

Under uvicorn such a task runs, and apps rely on that to delete a file or to record usage. Here the
handler is cancelled instead, and Starlette would skip the task. A server never sees an app's
response objects, so this module wraps the `__call__` of the classes, in the replica's process only.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

import anyio
from starlette.background import BackgroundTask
from starlette.responses import FileResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from miniserve.replica.asgi import current_exchange
from miniserve.replica.exchange import is_caused_by_disconnect

ResponseCall = Callable[[Response, Scope, Receive, Send], Awaitable[None]]


def run_tasks_of_cut_responses() -> None:
    """Wrap Starlette's response classes. Call this once."""
    for response_class in (Response, StreamingResponse, FileResponse):
        response_class.__call__ = _wrap(vars(response_class)["__call__"])  # type: ignore[method-assign,assignment]


def _wrap(call: ResponseCall) -> ResponseCall:
    @functools.wraps(call)
    async def wrapper(self: Response, scope: Scope, receive: Receive, send: Send) -> None:
        if getattr(self, "background", None) is None:  # A subclass may not set the attribute.
            await call(self, scope, receive, send)
        else:
            await _send_with_background(call, self, scope, receive, send)

    return wrapper


async def _send_with_background(
    call: ResponseCall, response: Response, scope: Scope, receive: Receive, send: Send
) -> None:
    has_sent_all = False  # From then on, the response runs its task itself.

    async def send_and_note_end(message: Message) -> None:
        nonlocal has_sent_all
        await send(message)
        if message["type"].endswith(".body"):
            has_sent_all = not message.get("more_body", False)

    try:
        await call(response, scope, receive, send_and_note_end)
    except BaseException as error:
        exchange = current_exchange.get()
        is_cut = exchange is not None and exchange.is_cancelled and is_caused_by_disconnect(error)
        if is_cut and not has_sent_all and response.background is not None:
            await _run_to_end(response.background)
        raise


async def _run_to_end(background: BackgroundTask) -> None:
    """Run a task, and wait for it whatever cancels the caller, so that it keeps its slot."""
    task = asyncio.ensure_future(background())
    with anyio.CancelScope(shield=True):  # Middleware may cancel through anyio, again and again.
        while not task.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([task])
    task.result()
