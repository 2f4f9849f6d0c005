"""MINISERVE_HOME: where an instance keeps its lock, its address, its token and its state."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from miniserve.exceptions import ConfigError, MiniserveError

if TYPE_CHECKING:
    from miniserve.instance.settings import NodeSettings


def path() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("MINISERVE_HOME") or "~/.miniserve"))


def token(home: str, *, create: bool = False) -> str:
    """MINISERVE_TOKEN, or else the home's own. It stays across restarts, so workers can rejoin."""
    file, chosen = Path(home, "token"), os.environ.get("MINISERVE_TOKEN", "").strip()
    if not (chosen.isascii() and chosen.isprintable()):
        raise ConfigError("MINISERVE_TOKEN may hold only printable ASCII characters.")
    with contextlib.suppress(FileNotFoundError):
        chosen = chosen or file.read_text().strip()
    if create:
        _write_privately(file, chosen := chosen or os.urandom(32).hex())
    if not chosen:
        raise ConfigError(
            "there is no token. Set MINISERVE_TOKEN to the contents of the file `token` in the "
            "head's MINISERVE_HOME."
        )
    return chosen


@contextlib.contextmanager
def claim(home: str) -> Iterator[None]:
    """The lock goes with the process, so a killed instance leaves no stale claim."""
    os.makedirs(home, mode=0o700, exist_ok=True)
    with open(Path(home, "instance.lock"), "w") as lock:
        deadline = time.monotonic() + 1  # `is_locked` holds it for an instant.
        while not _try_lock(lock.fileno(), fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise MiniserveError(
                    f"an instance is already running in {home}. Stop it with "
                    "`miniserve shutdown`, or set MINISERVE_HOME to another folder."
                )
            time.sleep(0.02)
        Path(home, "instance.json").unlink(missing_ok=True)
        try:
            yield
        finally:
            Path(home, "instance.json").unlink(missing_ok=True)


def address(host: str, port: int) -> str:
    """HOST:PORT, as this machine reaches what listens there."""
    host = _reachable(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def publish(settings: "NodeSettings") -> None:
    facts = {
        "pid": os.getpid(),
        "host": _reachable(settings.admin_host),
        "port": settings.admin_port,
        "socket": settings.controller_address,
        "tls_ca": settings.tls_ca or settings.tls_cert,
    }
    _write_privately(Path(settings.home, "instance.json"), json.dumps(facts))


def running(home: str) -> dict[str, Any] | None:
    """What the home's instance has published, if one is running. One that starts is waited for."""
    deadline = time.monotonic() + 10
    while is_locked(os.path.join(home, "instance.lock")) and time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError):
            facts: dict[str, Any] = json.loads(Path(home, "instance.json").read_text())
            return facts
        time.sleep(0.02)
    return None


def is_locked(file: str) -> bool:
    try:
        with open(file) as lock:
            return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _try_lock(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _write_privately(file: Path, text: str) -> None:
    draft = file.with_suffix(".draft")
    draft.unlink(missing_ok=True)
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as stream:
        stream.write(text)
    draft.replace(file)
