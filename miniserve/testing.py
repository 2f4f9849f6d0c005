"""`TestClient`, which serves an application on a real, temporary instance for a test."""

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
    """An HTTP response, with its whole body in `content`. Header names ignore case."""

    status_code: int
    headers: Message
    content: bytes

    @property
    def text(self) -> str:
        """The body, decoded as UTF-8."""
        return self.content.decode()

    def json(self) -> Any:
        """Parse the body as JSON."""
        return jsonlib.loads(self.content)


class TestClient(Generic[_T]):
    """Serves an application on a free port until it is closed, and sends HTTP requests to it.

        with TestClient(Model.bind()) as client:
            assert client.post("/", json={"text": "hello"}).status_code == 200

    The instance has a temporary home folder, apart from any other instance. While the client is
    open, the `serve` functions and any `miniserve` command that this process runs use its instance.
    Replicas are other processes, so the test's mocks do not reach them.

    Raises RuntimeError if this process is already serving, as it is while another client is open.
    Raises DeployFailedError if the application does not start.
    """

    __test__ = False  # pytest would collect a class whose name starts with "Test".

    def __init__(
        self,
        app: Application[_T],
        *,
        route_prefix: str | None = "/",
        http_options: Mapping[str, Any] | None = None,
    ) -> None:
        if run.owns_running_instance():
            raise RuntimeError("This process is already serving. Close that first.")
        # If a step raises, the stack undoes the earlier ones. Otherwise `close` does.
        with ExitStack() as cleanup:
            home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="miniserve-test-"))
            environment = mock.patch.dict(os.environ, MINISERVE_HOME=home, MINISERVE_ADDRESS="")
            cleanup.enter_context(environment)
            cleanup.callback(run.shutdown)
            run.start(http_options={"port": 0, **(http_options or {})})
            self.handle: DeploymentHandle[_T] = run.run(app, route_prefix=route_prefix)
            """A handle to the application's ingress."""
            self._port = Client.require().status()["http_options"]["port"]
            self.url = f"http://127.0.0.1:{self._port}"
            """The server's address, for any other HTTP or WebSocket client."""
            self._cleanup = cleanup.pop_all()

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
        """Send a request on a new connection, and read the whole response, whatever its status.

        `path` includes the route prefix, and `params` are added to its query string. The body is
        `json` encoded as JSON, or else `content`. `timeout` is in seconds, for each socket
        operation. `get`, `post`, `put`, `patch` and `delete` call this with their method.
        """
        request_headers = {name.lower(): value for name, value in (headers or {}).items()}
        if json is not None:
            content = jsonlib.dumps(json)
            request_headers.setdefault("content-type", "application/json")
        if isinstance(content, str):
            content = content.encode()
        if params:
            separator = "&" if "?" in path else "?"
            path += separator + urlencode(params, doseq=True)
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout)) as connection:
            connection.request(method, path, content, request_headers)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())

    get = partialmethod(request, "GET")
    post = partialmethod(request, "POST")
    put = partialmethod(request, "PUT")
    patch = partialmethod(request, "PATCH")
    delete = partialmethod(request, "DELETE")

    def close(self) -> None:
        """Stop the instance, remove its folder and restore the environment variables."""
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
