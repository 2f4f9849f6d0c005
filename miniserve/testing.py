"""A real instance for a test: on a free port, in a folder of its own, and gone afterwards."""

import http.client
import json as jsonlib
import os
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from email.message import Message
from functools import partialmethod
from typing import Any, Generic, Self, TypeVar
from unittest import mock
from urllib.parse import urlencode

from miniserve.api import run
from miniserve.app.deployment import Application
from miniserve.handle import DeploymentHandle
from miniserve.instance.client import Client

__all__ = ["Response", "TestClient"]

_T = TypeVar("_T")


@dataclass(frozen=True)
class Response:
    status_code: int
    headers: Message
    content: bytes

    @property
    def text(self) -> str:
        return self.content.decode()

    def json(self) -> Any:
        return jsonlib.loads(self.content)


class TestClient(Generic[_T]):
    """Serves an application until it is closed. Use it in a `with` block, one at a time.

    Meanwhile `serve.*` and the `miniserve` command, run from this process, address its instance.
    """

    __test__ = False

    def __init__(
        self,
        app: Application[_T],
        *,
        route_prefix: str | None = "/",
        http_options: Mapping[str, Any] | None = None,
    ) -> None:
        if run.owns_running_instance():
            raise RuntimeError("This process is already serving. Close that first.")
        with ExitStack() as undo:
            home = undo.enter_context(tempfile.TemporaryDirectory(prefix="miniserve-test-"))
            undo.enter_context(
                mock.patch.dict(os.environ, MINISERVE_HOME=home, MINISERVE_ADDRESS="")
            )
            undo.callback(run.shutdown)
            run.start(http_options={"port": 0, **(http_options or {})})
            self.handle: DeploymentHandle[_T] = run.run(app, route_prefix=route_prefix)
            self._port = Client.require().status()["http_options"]["port"]
            self.url = f"http://127.0.0.1:{self._port}"
            """For any other HTTP or WebSocket client."""
            self._undo = undo.pop_all()

    def request(
        self,
        method: str,
        path: str = "/",
        *,
        params: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        content: bytes | str | None = None,
        json: Any = None,
        timeout: float = 60,
    ) -> Response:
        sent = {name.lower(): value for name, value in (headers or {}).items()}
        if json is not None:
            content = jsonlib.dumps(json)
            sent.setdefault("content-type", "application/json")
        if params:
            path += ("&" if "?" in path else "?") + urlencode(params, doseq=True)
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout)) as connection:
            connection.request(
                method, path, content.encode() if isinstance(content, str) else content, sent
            )
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    get = partialmethod(request, "GET")
    post = partialmethod(request, "POST")
    put = partialmethod(request, "PUT")
    patch = partialmethod(request, "PATCH")
    delete = partialmethod(request, "DELETE")

    def close(self) -> None:
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
