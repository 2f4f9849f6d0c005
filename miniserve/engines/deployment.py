"""`serve.command`, and the class that its replicas run."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import Any, ClassVar, NamedTuple, Unpack

import aiohttp
import anyio
import orjson
from starlette.types import ASGIApp, Receive, Scope, Send

from miniserve import _context
from miniserve.api.deployment import deployment
from miniserve.api.ingress import ingress
from miniserve.app.deployment import Deployment, DeploymentOptions
from miniserve.engines.http import HeaderList, Upstream, end_to_end
from miniserve.engines.process import HOST, PORT_PLACEHOLDER, EngineProcess
from miniserve.engines.websocket import forward_websocket
from miniserve.exceptions import ConfigError, MiniserveError

_HEALTH_POLL_S = 0.05
_HEALTH_TIMEOUT_S = 5
# The start fails a little before `progress_deadline_s`, so that the error can say why.
_SHARE_OF_DEADLINE = 0.8


def command(
    command: Sequence[str | os.PathLike[str]],
    *,
    health_path: str = "/health",
    **options: Unpack[DeploymentOptions],
) -> "Deployment[Engine]":
    """Return a deployment whose replicas each run a program that serves HTTP.

        llama = serve.command(["llama-server", "-m", "model.gguf", "--port", "{port}"])
        app = llama.bind()

    "{port}" becomes a free port on 127.0.0.1. A replica is ready once a GET of `health_path`
    succeeds. No shell is involved. The options are those of `@serve.deployment`.
    """
    if isinstance(command, str | bytes) or not command:
        raise ConfigError(
            'serve.command takes a list, such as ["llama-server", "--port", "{port}"], '
            f"because it runs no shell. It got {command!r}."
        )
    words = [str(word) for word in command]
    if not any(PORT_PLACEHOLDER in word for word in words):
        raise ConfigError(
            'serve.command needs "{port}" in an argument, so that each replica has its own port. '
            'For a variable, begin with ["env", "PORT={port}"].'
        )
    if not health_path.startswith("/"):
        raise ConfigError(f"health_path should begin with '/', got {health_path!r}.")
    if options.get("warm_start") == "model":
        raise ConfigError('serve.command cannot have warm_start="model": a program is not forked.')
    options.setdefault("name", os.path.basename(words[0]))
    attributes = {"command": words, "health_path": health_path}
    return deployment(ingress()(type("Command", (Engine,), attributes)), **options)


class EngineResponse(NamedTuple):
    """What `handle.request.remote(...)` gives."""

    status_code: int
    headers: dict[str, str]
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode()

    def json(self) -> Any:
        return orjson.loads(self.content)


# Stored pickles name this class: keep its module and its name.
class Engine:
    """Each command has a subclass, which sets these two."""

    command: ClassVar[list[str]]
    health_path: ClassVar[str]

    async def __init__(self) -> None:  # type: ignore[misc]
        self._process = EngineProcess(self.command)
        self._upstream = Upstream(HOST, self._process.port)
        await self._process.start()
        await self._wait_until_healthy()
        self._watching = asyncio.create_task(self._exit_with_engine())

    async def _wait_until_healthy(self) -> None:
        process = self._process
        timeout_s = _SHARE_OF_DEADLINE * (_context.start_deadline - monotonic())
        deadline = monotonic() + timeout_s
        while True:
            problem = await self._find_problem(min(timeout_s, _HEALTH_TIMEOUT_S))
            if not process.is_running:
                ending = await process.wait()
                raise MiniserveError(f"{ending} while starting. {process.describe_output()}")
            if problem is None:
                return
            if monotonic() > deadline:
                raise MiniserveError(
                    f"{process.name} was not healthy within {timeout_s:.0f} s: {problem}. Check "
                    f"health_path, or raise progress_deadline_s. {process.describe_output()}"
                )
            await anyio.sleep(_HEALTH_POLL_S)

    async def _find_problem(self, timeout_s: float | None) -> str | None:
        subject = f"GET {self.health_path} on port {self._process.port}"
        try:
            with anyio.fail_after(timeout_s):
                async with self._upstream.request("GET", self.health_path.encode(), []) as response:
                    await response.read()
        except (aiohttp.ClientError, TimeoutError):
            return f"{subject} got no answer"
        return None if response.ok else f"{subject} got status {response.status}"

    async def _exit_with_engine(self) -> None:
        """Its calls then fail as those of a dead replica do, and the controller replaces it."""
        print(f"{await self._process.wait()}.", file=sys.stderr, flush=True)
        os._exit(1)

    async def check_health(self) -> None:
        problem = await self._find_problem(timeout_s=None)
        if problem is not None:
            raise MiniserveError(f"{self._process.name} is not healthy: {problem}.")

    async def __del__(self) -> None:
        if hasattr(self, "_watching"):
            self._watching.cancel()
        await self._upstream.session.close()
        await self._process.stop()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._answer

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._upstream.forward(scope, receive, send)
        elif scope["type"] == "websocket":
            await forward_websocket(self._upstream, scope, receive, send)

    # For handles.

    async def request(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        content: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> EngineResponse:
        """Send one request to the engine, and return its whole response."""
        async with self._send(method, path, json, content, headers) as response:
            names = {name.lower(): value for name, value in response.headers.items()}
            return EngineResponse(response.status, names, await response.read())

    async def stream(
        self,
        method: str,
        path: str,
        *,
        json: Any = None,
        content: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[bytes]:
        """Yield the response's body as it arrives. Raises MiniserveError for an error's status."""
        async with self._send(method, path, json, content, headers) as response:
            if not response.ok:
                text = await response.text(errors="replace")
                raise MiniserveError(f"{method} {path} got status {response.status}: {text}")
            async for piece in response.content.iter_any():
                yield piece

    async def relay(
        self, method: str, target: bytes, headers: HeaderList, body: bytes
    ) -> AsyncIterator[Any]:
        """For `miniserve.llm`: yield the status with the headers, and then the body's pieces."""
        async with self._upstream.request(method, target, headers, body) as response:
            yield response.status, end_to_end(response.raw_headers)
            async for piece in response.content.iter_any():
                yield piece

    def _send(
        self,
        method: str,
        path: str,
        json: Any,
        content: bytes | None,
        headers: Mapping[str, str] | None,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        values = {name.lower(): value for name, value in (headers or {}).items()}
        if json is not None:
            content = orjson.dumps(json)
            values.setdefault("content-type", "application/json")
        pairs = [(name.encode(), value.encode()) for name, value in values.items()]
        return self._upstream.request(method, path.encode(), pairs, content)
