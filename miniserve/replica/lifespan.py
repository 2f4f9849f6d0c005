"""The ASGI lifespan protocol, which tells an app that its replica starts and shuts down."""

import contextlib
from typing import Any

from anyio import EndOfStream, create_memory_object_stream
from anyio.abc import TaskGroup
from starlette.types import ASGIApp, Message

_EVENTS = 2
"""There are only startup and shutdown, so neither side ever waits to send."""


class Lifespan:
    """Runs an app's lifespan call as a task, and sends it the two events.

    An app that raises or returns without answering does not use the protocol, which ASGI allows.
    """

    def __init__(self, app: ASGIApp, tasks: TaskGroup) -> None:
        self.state: dict[str, Any] = {}
        """The app fills this as it starts, and each request's scope gets a copy."""
        self._app = app
        self._event_sender, self._event_receiver = create_memory_object_stream[Message](_EVENTS)
        self._answer_sender, self._answer_receiver = create_memory_object_stream[Message](_EVENTS)
        tasks.start_soon(self._run_app)

    async def start_up(self) -> None:
        await self._send_event("startup")

    async def shut_down(self) -> None:
        await self._send_event("shutdown")

    async def _run_app(self) -> None:
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        with self._answer_sender, contextlib.suppress(Exception):
            await self._app(scope, self._event_receiver.receive, self._answer_sender.send)

    async def _send_event(self, event: str) -> None:
        """Send an event and wait for the answer. Raises RuntimeError if the app reports failure."""
        self._event_sender.send_nowait({"type": f"lifespan.{event}"})
        try:
            answer = await self._answer_receiver.receive()
        except EndOfStream:
            return
        if answer["type"].endswith(".failed"):
            raise RuntimeError(f"The ASGI app's {event} failed:\n{answer.get('message', '')}")
