"""The admin API's client, for the command line and for `serve.*`. It imports nothing heavy."""

import http.client
import json
import os
import ssl
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from miniserve.exceptions import ConfigError, DeployFailedError, MiniserveError
from miniserve.instance import home
from miniserve.instance.deploy_result import DeployResult

Json = dict[str, Any]

ELAPSED_HEADER = "miniserve-elapsed-s"
"""How long ago a deploy began, so that changes made during its upload count as later ones."""
CONFIG_PATH_HEADER = "miniserve-config-path"

_TIMEOUT_S = 60
BUILD_TIMEOUT_S = 3700
# A controller that is restarting drops the requests that it held.
_READ_ATTEMPTS = 5


class UnreachableError(MiniserveError):
    pass


class NotFoundError(MiniserveError):
    pass


@dataclass(frozen=True)
class Client:
    host: str
    port: int
    token: str = field(repr=False)
    tls_ca: str | None = None
    uses_tls: bool = False
    socket: str | None = None
    """The controller's Unix socket, for an instance on this machine."""

    @classmethod
    def find(cls, address: str | None = None) -> "Client | None":
        """The instance at the address, or at MINISERVE_ADDRESS, or else in MINISERVE_HOME."""
        if own and not address:
            return own
        if address := address or os.environ.get("MINISERVE_ADDRESS"):
            tls_ca = os.environ.get("MINISERVE_TLS_CA") or None
            uses_tls = bool(tls_ca) or address.startswith("https://")
            return cls(*split_address(address), home.token(home.path()), tls_ca, uses_tls)
        if not (facts := home.running(home.path())):
            return None
        token, tls_ca = home.token(home.path()), facts["tls_ca"]
        return cls(facts["host"], facts["port"], token, tls_ca, bool(tls_ca), facts["socket"])

    @classmethod
    def require(cls, address: str | None = None) -> "Client":
        if client := cls.find(address):
            return client
        raise UnreachableError(
            f"no miniserve instance is running in {home.path()}. Start one with `miniserve start` "
            "or `miniserve run MODULE:APP`, or name one with --address."
        )

    @property
    def url(self) -> str:
        return url_of(self.host, self.port, self.uses_tls)

    def get(self, path: str, **query: Any) -> Any:
        given = urlencode({key: value for key, value in query.items() if value is not None})
        attempts = 0
        while True:
            try:
                return self.send("GET", f"{path}?{given}")
            except UnreachableError as error:
                attempts += 1
                was_dropped = isinstance(error.__cause__, ConnectionResetError | BrokenPipeError)
                # On this machine, a port that still takes connections is held by a live worker.
                if not was_dropped or (attempts >= _READ_ATTEMPTS and not self.socket):
                    raise
                time.sleep(0.1)

    def send(
        self,
        method: str,
        path: str,
        body: Any = None,
        timeout_s: float = _TIMEOUT_S,
        began_at: float | None = None,
    ) -> Any:
        """`path` is below /api/serve. A refusal is raised with the server's own words.

        `began_at` is the `time.monotonic()` at which the deploy that this request sends began.
        """
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection = self._connect(timeout_s)
        try:
            headers = {"authorization": f"Bearer {self.token}"}
            if began_at is not None:
                headers[ELAPSED_HEADER] = str(time.monotonic() - began_at)
            connection.request(method, f"/api/serve/{path}", data, headers)
            response = connection.getresponse()
            text = response.read().decode(errors="replace")
            if response.status == 200:
                return json.loads(text) if text else None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UnreachableError(f"no answer from miniserve at {self.url}: {error}") from error
        finally:
            connection.close()
        if (where := response.getheader(CONFIG_PATH_HEADER)) is not None:
            raise ConfigError(text, json.loads(where))
        if response.status == 404:
            raise NotFoundError(text)
        raise (DeployFailedError if response.status == 400 else MiniserveError)(text)

    def _connect(self, timeout_s: float) -> http.client.HTTPConnection:
        if not self.uses_tls:
            return http.client.HTTPConnection(self.host, self.port, timeout_s)
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
        except OSError as error:
            raise ConfigError(f"cannot read the TLS authority {self.tls_ca}: {error}") from None
        context.check_hostname = not self.tls_ca  # A private authority vouches for the head itself.
        return http.client.HTTPSConnection(self.host, self.port, timeout=timeout_s, context=context)

    def status(self) -> Json:
        status: Json = self.get("applications/")
        return status

    def upload(self, data: bytes) -> str:
        name: str = self.send("POST", "blobs", data, BUILD_TIMEOUT_S)["name"]
        return name

    def alter(self, app: str, action: str, **body: Any) -> DeployResult:
        result: DeployResult = self.send(
            "POST", f"applications/{quote(app, safe='')}/{action}", body
        )
        return result

    def delete(self, app: str) -> None:
        if not app:  # Its path would be the one that deletes every application.
            raise NotFoundError(f"there is no application {app!r}.")
        self.send("DELETE", f"applications/{quote(app, safe='')}")

    def wait_until_down(self) -> None:
        try:
            while True:
                self.send("GET", "events?limit=1")
                time.sleep(0.02)
        except UnreachableError:
            pass
        while self.socket and home.is_locked(os.path.join(home.path(), "instance.lock")):
            time.sleep(0.01)


own: Client | None = None
"""In a replica: its instance, which may be on another machine."""


def split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname:
            return parts.hostname, parts.port or 8265
    except ValueError:
        pass
    raise ConfigError(f"{address!r} is not an address of the form HOST:PORT.")


def url_of(host: str, port: int, uses_tls: bool = False) -> str:
    return f"{'https' if uses_tls else 'http'}://{home.address(host, port)}"
