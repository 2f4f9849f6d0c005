"""The home folder, MINISERVE_HOME, and the names of all the files in it.

At most one instance runs in a home. Its head holds the lock file for as long as it runs, and
publishes its address beside it. Commands on the same machine find the instance that way.
"""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from miniserve.instance.settings import NodeSettings

LOCK_FILE = "instance.lock"
INFO_FILE = "instance.json"
TOKEN_FILE = "token"
ENVIRONMENTS_FOLDER = "environments"
RESERVE_FILE = "reserve"
# These two are in `NodeSettings.state_folder`, which is the home only if the state is to be kept.
STORE_FILE = "state.db"
LOGS_FOLDER = "logs"

_CLAIM_TIMEOUT_S = 1
"""`is_locked` holds the lock for an instant, so one failure to take it proves nothing."""
_PUBLISH_TIMEOUT_S = 10
"""How long a command waits for an instance that holds the lock but is still starting."""
_POLL_S = 0.02
_TOKEN_BYTES = 32
WILDCARDS = ("0.0.0.0", "::")
"""The hosts that stand for every address. A server on the second also accepts IPv4."""


class InstanceInfo(TypedDict):
    """The contents of INFO_FILE: how a process on this machine reaches the instance."""

    pid: int
    """The process id of the head's worker."""
    host: str
    port: int
    """The admin port."""
    socket: str
    """The path of the controller's Unix socket."""
    tls_ca: str | None


def path() -> str:
    """The absolute path of this process's home folder."""
    folder = os.environ.get("MINISERVE_HOME") or "~/.miniserve"
    return os.path.abspath(os.path.expanduser(folder))


def token(home: str, *, create: bool = False) -> str:
    """Return MINISERVE_TOKEN, or else the token that is stored in the home.

    With `create`, the token is stored, and a new one is made if there is none. A stored token
    outlives the instance, so that workers can rejoin a head that has restarted.
    """
    file = Path(home, TOKEN_FILE)
    value = os.environ.get("MINISERVE_TOKEN", "").strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError("MINISERVE_TOKEN may hold only printable ASCII characters.")
    stored = ""
    if create or not value:
        with contextlib.suppress(FileNotFoundError):
            stored = file.read_text().strip()
    value = value or stored
    if create:
        value = value or os.urandom(_TOKEN_BYTES).hex()
        if value == stored:  # The disk may be full.
            file.chmod(0o600)
        else:
            _write_privately(file, value)
    if not value:
        raise ConfigError(
            "there is no token. Set MINISERVE_TOKEN to the contents of the file "
            f"`{TOKEN_FILE}` in the head's MINISERVE_HOME."
        )
    return value


@contextlib.contextmanager
def claim(home: str) -> Iterator[None]:
    """Hold the home's lock, or raise MiniserveError if another instance holds it.

    The kernel releases the lock when the process ends, so a killed instance leaves no stale claim.
    """
    os.makedirs(home, mode=0o700, exist_ok=True)
    info_file = Path(home, INFO_FILE)
    with open(Path(home, LOCK_FILE), "w") as lock:
        deadline = time.monotonic() + _CLAIM_TIMEOUT_S
        while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise MiniserveError(
                    f"an instance is already running in {home}. Stop it with "
                    "`miniserve shutdown`, or set MINISERVE_HOME to another folder."
                )
            time.sleep(_POLL_S)
        info_file.unlink(missing_ok=True)  # A killed instance leaves its file behind.
        try:
            yield
        finally:
            info_file.unlink(missing_ok=True)


def is_claimed(home: str) -> bool:
    """Whether an instance is starting, running or stopping in the home."""
    return is_locked(os.path.join(home, LOCK_FILE))


def publish(settings: "NodeSettings") -> None:
    """Write the address of this head where `running` finds it."""
    info = InstanceInfo(
        pid=os.getpid(),
        host=connectable(settings.admin_host),
        port=settings.admin_port,
        socket=settings.controller_socket,
        tls_ca=settings.tls_ca or settings.tls_cert,
    )
    _write_privately(Path(settings.home, INFO_FILE), json.dumps(info))


def running(home: str) -> InstanceInfo | None:
    """Describe the instance that runs in the home, if any. Waits for one that is still starting."""
    deadline = time.monotonic() + _PUBLISH_TIMEOUT_S
    while is_claimed(home) and time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            info: InstanceInfo = json.loads(Path(home, INFO_FILE).read_text())
            return info
        time.sleep(_POLL_S)
    return None


def address(host: str, port: int) -> str:
    """The HOST:PORT by which this machine reaches a server that listens on `host` and `port`."""
    host = connectable(host)
    if ":" in host:
        return f"[{host}]:{port}"
    return f"{host}:{port}"


def is_locked(file: str) -> bool:
    """Whether some process holds an exclusive lock on the file."""
    try:
        with open(file) as lock:
            return is_held(lock.fileno())
    except (FileNotFoundError, NotADirectoryError):
        return False


def is_held(descriptor: int) -> bool:
    """Like `is_locked`, for a file that is open, and may have been removed since."""
    return not _try_lock(descriptor, fcntl.LOCK_SH)


def connectable(host: str) -> str:
    """The address at which this machine reaches a server that listens on `host`."""
    if host in WILDCARDS:
        return "127.0.0.1"  # A container may have no IPv6 address, not even ::1.
    return host


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_privately(file: Path, text: str) -> None:
    """Replace a file atomically with one that only this user can read."""
    draft = file.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    with open(descriptor, "w") as stream:
        stream.write(text)
    draft.replace(file)
