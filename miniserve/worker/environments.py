"""What a version needs on this node before it can start: its code, and its `pip` packages."""

import contextlib
import fcntl
import os
import shutil
import site
import sys
import sysconfig
import zipfile
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.actor.spec import Source, digest
from miniserve.exceptions import MiniserveError

_PIP_TIMEOUT_S = 1800
_KEPT_BLOBS = 50


@dataclass(frozen=True)
class Environment:
    archive: str | None
    pickled: str | None
    python: str | None
    """Set when a fork will not do."""


class Environments:
    def __init__(self, folder: Path, home: Path, fetch: Callable[[str], Awaitable[bytes]]) -> None:
        self._blobs = folder / "code"
        self._venvs = home / "environments"
        self._fetch = fetch
        self._locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._in_use: dict[object, set[str | None]] = {}

    async def prepare(self, user: object, source: Source, pickled: str | None) -> Environment:
        """Raises MiniserveError or OSError. Call `release` when the process has ended."""
        self._in_use[user] = {source.archive, pickled}
        python = sys.executable if source.env_vars else None
        return Environment(
            archive=source.archive and await self._blob(source.archive, source.is_working_dir),
            pickled=pickled and await self._blob(pickled, unpack=False),
            python=await self._venv(source.pip) if source.pip else python,
        )

    def release(self, user: object) -> None:
        self._in_use.pop(user, None)

    async def _blob(self, name: str, unpack: bool) -> str:
        path = self._blobs / (f"{name}.d" if unpack else name)
        async with self._locks[name]:
            if not path.exists():
                data = await self._fetch(name)
                used = set().union(*self._in_use.values())
                await anyio.to_thread.run_sync(self._keep, path, data, unpack, used)
        return str(path)

    def _keep(self, path: Path, data: bytes, unpack: bool, used: set[str | None]) -> None:
        self._blobs.mkdir(exist_ok=True)
        for old in sorted(self._blobs.iterdir(), key=os.path.getmtime)[:-_KEPT_BLOBS]:
            if old.stem not in used:
                shutil.rmtree(old, ignore_errors=True) if old.is_dir() else old.unlink()
        draft = path.with_suffix(".draft")
        draft.write_bytes(data)
        if unpack:
            with zipfile.ZipFile(draft) as archive:
                draft.unlink()
                draft.mkdir()
                archive.extractall(draft)
        draft.rename(path)

    async def _venv(self, requirements: list[str]) -> str:
        """The requirements come first, and then all that the worker's own Python has."""
        folder = self._venvs / digest(requirements, sys.executable, sys.version)
        python, done = folder / "bin" / "python", folder / "ready"
        if done.exists():
            return str(python)
        self._venvs.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            while True:  # Other nodes on this machine share the cache.
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                await anyio.sleep(0.2)
            if not done.exists():
                await _run(sys.executable, "-m", "venv", "--clear", str(folder))
                packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
                links = (
                    f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()
                )
                (packages / "worker.pth").write_text("".join(links))
                (listed := folder / "requirements.txt").write_text("\n".join(requirements))
                await _run(str(python), "-m", "pip", "install", "--no-input", "-qr", str(listed))
                done.touch()
        return str(python)


async def _run(*command: str) -> None:
    with anyio.move_on_after(_PIP_TIMEOUT_S):
        ended = await anyio.run_process(command, check=False)
        if not ended.returncode:
            return
        said = (ended.stderr or ended.stdout).decode(errors="replace").strip()[-2000:]
        raise MiniserveError(f"runtime_env: `{' '.join(command[2:4])}` failed:\n{said}")
    raise MiniserveError(f"runtime_env: pip took over {_PIP_TIMEOUT_S} s.")
