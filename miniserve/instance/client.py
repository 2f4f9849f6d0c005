"""The HTTP client of the admin API, for the command line and for `serve.run` and its like.

It uses only the standard library, so that a command starts quickly. `events.py` and `waiting.py`
build on it.
"""

import contextlib
import http.client
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode, urlsplit

from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.instance import home
from miniserve.instance.deploy_result import DeployResult
from miniserve.wire.auth import client_context

if TYPE_CHECKING:
    from miniserve.instance.settings import NodeSettings

Json = dict[str, Any]

ELAPSED_HEADER = "miniserve-elapsed-s"
"""How long ago a deploy began, so that changes made during its upload count as later ones."""
CONFIG_PATH_HEADER = "miniserve-config-path"
"""The `path` of a ConfigError as JSON, by which the command finds the line in a config file."""
CONFIG_PROBLEMS_HEADER = "miniserve-config-problems"
"""For a ConfigError with several problems, the `path` of each and its number of lines, as JSON."""
DEPLOY_OPTIONS_FEATURE = "deploy_options"
"""Listed under `features` in the status of a head that knows canaries, checks and messages."""
MAX_RECORDS = 10_000
"""The most events or log lines that one request can ask for."""
BUILD_TIMEOUT_S = 3700
"""Longer than the controller waits for a build, so that its error arrives first."""

_DEFAULT_TIMEOUT_S = 60
_DEFAULT_ADMIN_PORT = 8265
_REMOTE_GET_ATTEMPTS = 5
_RETRY_DELAY_S = 0.1
_SHUTDOWN_POLL_S = 0.01
_DOWNLOAD_PIECE_BYTES = 2**20


class UnreachableError(MiniserveError):
    """No instance is running, or it did not answer."""


class NotFoundError(MiniserveError):
    """The instance has no application, deployment or deploy of that name or number."""


@dataclass(frozen=True)
class Client:
    """An instance's admin address and credentials. Each request opens its own connection."""

    host: str
    port: int
    token: str = field(repr=False)
    tls_ca: str | None = None
    uses_tls: bool = False
    socket: str | None = None
    """The controller's Unix socket, if the instance was found in MINISERVE_HOME."""
    host_header: str | None = None
    """Sent in place of `host`, which the head may not know as one of its names."""

    @classmethod
    def find(cls, address: str | None = None) -> "Client | None":
        """Return a client for the first of these that applies, or None.

        1. `address`.
        2. Inside a replica, the replica's own instance.
        3. The address in MINISERVE_ADDRESS.
        4. The instance that is running in MINISERVE_HOME.
        """
        if own and not address:
            return own
        address = address or os.environ.get("MINISERVE_ADDRESS")
        if address:
            return cls._at_address(address)
        return cls._in_home()

    @classmethod
    def require(cls, address: str | None = None) -> "Client":
        """Like `find`, but raise UnreachableError if there is no instance."""
        client = cls.find(address)
        if client is None:
            raise UnreachableError(
                f"no miniserve instance is running in {home.path()}. Start one with "
                "`miniserve start` or `miniserve run MODULE:APP`, or name one with --address."
            )
        return client

    @classmethod
    def of_node(cls, settings: "NodeSettings") -> "Client":
        """Return a client for the instance that a node belongs to."""
        host, port = settings.join or (settings.admin_host, settings.admin_port)
        tls_ca = settings.tls_ca or settings.tls_cert
        host = home.connectable(host)
        # A node's links show that no reverse proxy is in the way, which would need the real name.
        return cls(host, port, settings.token, tls_ca, bool(tls_ca), host_header="localhost")

    @classmethod
    def _at_address(cls, address: str) -> "Client":
        host, port = split_address(address)
        tls_ca = os.environ.get("MINISERVE_TLS_CA") or None
        uses_tls = bool(tls_ca) or address.startswith("https://")
        return cls(host, port, home.token(home.path()), tls_ca, uses_tls)

    @classmethod
    def _in_home(cls) -> "Client | None":
        published = home.running(home.path())
        if not published:
            return None
        return cls(
            host=published["host"],
            port=published["port"],
            token=home.token(home.path()),
            tls_ca=published["tls_ca"],
            uses_tls=bool(published["tls_ca"]),
            socket=published["socket"],
        )

    @property
    def url(self) -> str:
        return url_of(self.host, self.port, self.uses_tls)

    @property
    def is_local(self) -> bool:
        """True if the instance was found in MINISERVE_HOME, and so runs on this machine."""
        return bool(self.socket)

    def set_grpc_options(self, options: Json) -> None:
        config = {"applications": [], "grpc_options": options}
        self.send("POST", "deploy", {"config": config}, BUILD_TIMEOUT_S)

    def status(self) -> Json:
        status: Json = self.get("applications/")
        return status

    def knows_deploy_options(self) -> bool:
        """False for a head of an earlier release, which has no canaries, checks or messages."""
        return DEPLOY_OPTIONS_FEATURE in self.status().get("features", [])

    def require_deploy_options(self, wanted: str) -> None:
        """Raise MiniserveError for a head of an earlier release. `wanted` names what it lacks."""
        if not self.knows_deploy_options():
            raise MiniserveError(
                f"the instance at {self.url} runs an earlier release of miniserve, which cannot "
                f"do {wanted}. Nothing has changed. Upgrade its head first."
            )

    def upload(self, data: bytes) -> str:
        """Store a blob on the head, and return its name."""
        name: str = self.send("POST", "blobs", data, BUILD_TIMEOUT_S)["name"]
        return name

    def scale(self, app: str, deployment: str, counts: Json) -> DeployResult:
        return self._change(app, f"deployments/{_quote_name(deployment)}/scale", counts)

    def restart(self, app: str, deployment: str | None) -> DeployResult:
        return self._change(app, "restart", {"deployment": deployment})

    def rollback(self, app: str, deploy_number: int | None) -> DeployResult:
        return self._change(app, "rollback", {"to": deploy_number})

    def promote(self, app: str) -> DeployResult:
        self.require_deploy_options("a canary")
        return self._change(app, "promote", {})

    def pass_check(self, app: str, deploy_number: int | None) -> None:
        self._change(app, "check/pass", {"deploy": deploy_number})

    def fail_check(self, app: str, deploy_number: int | None, reason: str) -> None:
        self._change(app, "check/fail", {"deploy": deploy_number, "reason": reason})

    def _change(self, app: str, action: str, body: Json) -> DeployResult:
        result: DeployResult = self.send("POST", f"applications/{_quote_name(app)}/{action}", body)
        return result

    def delete(self, app: str) -> None:
        if not app:  # The path for an empty name is the one that deletes every application.
            raise NotFoundError(f"there is no application {app!r}.")
        self.send("DELETE", f"applications/{_quote_name(app)}")

    def wait_until_down(self) -> None:
        """Wait until the instance stops answering and, if it is local, has released its home."""
        with contextlib.suppress(UnreachableError):
            while True:
                self.send("GET", "events?limit=1")
                time.sleep(_SHUTDOWN_POLL_S)
        while self.is_local and home.is_claimed(home.path()):
            time.sleep(_SHUTDOWN_POLL_S)

    def get(self, path: str, **query: Any) -> Any:
        """Send a GET, and repeat it if the connection is dropped, as when the controller restarts.

        A query value of None is left out.
        """
        query_string = urlencode({key: value for key, value in query.items() if value is not None})
        attempts = 0
        while True:
            attempts += 1
            try:
                return self.send("GET", f"{path}?{query_string}")
            except UnreachableError as error:
                was_dropped = isinstance(error.__cause__, ConnectionResetError | BrokenPipeError)
                # A local port that still accepts connections is held by a live worker, which
                # will restart the controller. A remote one may belong to anything.
                may_retry = self.is_local or attempts < _REMOTE_GET_ATTEMPTS
                if not (was_dropped and may_retry):
                    raise
            time.sleep(_RETRY_DELAY_S)

    def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        timeout_s: float = _DEFAULT_TIMEOUT_S,
        began_at: float | None = None,
    ) -> Any:
        """Send one request to a path below /api/serve, and return the JSON of its response.

        `body` is bytes or a JSON value. `began_at` is the `time.monotonic()` at which the deploy
        that this request sends began. A refusal is raised with the server's own message.
        """
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        headers = {}
        if began_at is not None:
            headers[ELAPSED_HEADER] = str(time.monotonic() - began_at)
        with self._response(method, path, body, headers, timeout_s) as response:
            return json.loads(response.read().decode(errors="replace") or "null")

    def download(self, path: str) -> Iterator[bytes]:
        """Send a GET, and yield the pieces of its response."""
        with self._response("GET", path, None, {}, BUILD_TIMEOUT_S) as response:
            while piece := response.read(_DOWNLOAD_PIECE_BYTES):
                yield piece
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)

    @contextlib.contextmanager
    def _response(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str], timeout_s: float
    ) -> Iterator[http.client.HTTPResponse]:
        """Give a successful response to a block, which reads it."""
        connection = self._connect(timeout_s)
        headers = headers | {"authorization": f"Bearer {self.token}"}
        if self.host_header:
            headers["host"] = self.host_header
        try:
            connection.request(method, f"/api/serve/{path}", body, headers)
            response = connection.getresponse()
            if response.status == 200:
                yield response
                return
            text = response.read().decode(errors="replace")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UnreachableError(f"no answer from miniserve at {self.url}: {error}") from error
        finally:
            connection.close()
        raise _error_for(response, text)

    def _connect(self, timeout_s: float) -> http.client.HTTPConnection:
        if not self.uses_tls:
            return http.client.HTTPConnection(self.host, self.port, timeout_s)
        if not self.tls_ca:
            return http.client.HTTPSConnection(self.host, self.port, timeout=timeout_s)
        try:
            context = client_context(self.tls_ca)
        except OSError as error:
            raise ConfigError(f"cannot read the TLS authority {self.tls_ca}: {error}") from None
        return http.client.HTTPSConnection(self.host, self.port, timeout=timeout_s, context=context)


own: Client | None = None
"""Set inside a replica to the client for its own instance, whose head may be another machine."""


def split_address(address: str) -> tuple[str, int]:
    """Return the host and port of `HOST`, `HOST:PORT` or a URL."""
    url = address if "://" in address else f"//{address}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname:
            return parts.hostname, parts.port or _DEFAULT_ADMIN_PORT
    raise ConfigError(f"{address!r} is not an address of the form HOST:PORT.")


def url_of(host: str, port: int, uses_tls: bool = False) -> str:
    scheme = "https" if uses_tls else "http"
    return f"{scheme}://{home.address(host, port)}"


def _quote_name(name: str) -> str:
    return quote(name, safe="")


def _error_for(response: http.client.HTTPResponse, message: str) -> MiniserveError:
    outline = response.getheader(CONFIG_PROBLEMS_HEADER)
    if outline is not None:
        lines = iter(message.split("\n"))
        return ConfigError.combine(
            [
                ConfigError("\n".join(islice(lines, count)), path)
                for path, count in json.loads(outline)
            ]
        )
    config_path = response.getheader(CONFIG_PATH_HEADER)
    if config_path is not None:
        return ConfigError(message, json.loads(config_path))
    if response.status == 404:
        return NotFoundError(message)
    if response.status == 400:
        return DeployFailedError(message)
    return MiniserveError(message)
