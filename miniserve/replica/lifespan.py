"""An ASGI app's lifespan."""

import contextlib
from typing import Any

import anyio
from anyio.abc import TaskGroup
from starlette.types import ASGIApp, Message


class Lifespan:
    """An app that raises before its first answer does not speak the protocol, which is allowed."""

    def __init__(self, app: ASGIApp, tasks: TaskGroup) -> None:
        self.state: dict[str, Any] = {}
        self._events, events = anyio.create_memory_object_stream[Message](2)
        answers, self._answers = anyio.create_memory_object_stream[Message](2)

        async def run() -> None:
            scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self.state}
            with answers, contextlib.suppress(Exception):
                await app(scope, events.receive, answers.send)

        tasks.start_soon(run)

    async def announce(self, event: str) -> None:
        self._events.send_nowait({"type": f"lifespan.{event}"})
        with contextlib.suppress(anyio.EndOfStream):
            answer = await self._answers.receive()
            if answer["type"].endswith(".failed"):
                raise RuntimeError(f"The ASGI app's {event} failed:\n{answer.get('message', '')}")
