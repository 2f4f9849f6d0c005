"""What a version needs on this node before it can start: its code, and its `pip` packages."""

import contextlib
import fcntl
import os
import shlex
import shutil
import sys
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.app import archive
from miniserve.spec import Source, digest
from miniserve.worker.virtualenvs import _anchored, _install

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
        self._one_writer = anyio.CapacityLimiter(1)
        self._in_use: dict[object, set[str | None]] = {}

    async def prepare(self, user: object, source: Source, pickled: str | None) -> Environment:
        """Raises MiniserveError or OSError. Call `release` when the process has ended."""
        self._in_use[user] = {source.archive, pickled}
        code = source.archive and await self._blob(source.archive, source.is_working_dir)
        python = sys.executable if source.env_vars else None
        if source.pip:
            folder = code if code and source.is_working_dir else source.folder or source.cwd
            python = await self._venv([_anchored(line.strip(), folder) for line in source.pip])
        return Environment(code, pickled and await self._blob(pickled, unpack=False), python)

    def release(self, user: object) -> None:
        self._in_use.pop(user, None)

    async def _blob(self, name: str, unpack: bool) -> str:
        path = self._blobs / (f"{name}.d" if unpack else name)
        async with self._locks[name]:
            if not path.exists():
                data = await self._fetch(name)
                used = set().union(*self._in_use.values())
                keep = partial(self._keep, path, data, unpack, used)
                await anyio.to_thread.run_sync(keep, limiter=self._one_writer)
        return str(path)

    def _keep(self, path: Path, data: bytes, unpack: bool, used: set[str | None]) -> None:
        self._blobs.mkdir(exist_ok=True)
        for old in sorted(self._blobs.iterdir(), key=os.path.getmtime)[:-_KEPT_BLOBS]:
            if old.stem not in used:
                shutil.rmtree(old, ignore_errors=True) if old.is_dir() else old.unlink()
        draft = path.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # A full disk may have left one.
        if unpack:
            archive.unpack(data, draft)
        else:
            draft.write_bytes(data)
        draft.rename(path)

    async def _venv(self, requirements: list[str]) -> str:
        """The requirements come first, and then all that the worker's own Python has."""
        files = [shlex.split(one)[1] for one in requirements if one.startswith(("-r /", "-r '/"))]
        contents = [Path(file).read_text(errors="replace") for file in files]
        folder = self._venvs / digest(requirements, sys.executable, sys.version, *contents)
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
                await _install(folder, requirements)
                done.touch()
        return str(python)
