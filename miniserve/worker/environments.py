"""What a version needs on this node before it can start: its code, and its `pip` packages."""

import contextlib
import fcntl
import importlib.util
import os
import re
import shlex
import shutil
import site
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.app import archive
from miniserve.exceptions import MiniserveError
from miniserve.spec import Source, digest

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


def _anchored(line: str, folder: str) -> str:
    """A line of requirements, with a relative path taken from the app's folder."""
    option = re.fullmatch(
        r"(-[rcef]|--(?:requirement|constraint|editable|find-links))[ =]+(.+)", line
    )
    if option and os.path.exists(path := os.path.join(folder, option[2])):
        return f"{option[1]} {shlex.quote(os.path.normpath(path))}"
    is_path = line.startswith(".") or (line.endswith((".whl", ".tar.gz")) and ":" not in line)
    return os.path.normpath(os.path.join(folder, line)) if is_path else line


async def _install(folder: Path, requirements: list[str]) -> None:
    # The worker's own pip, where it has one, saves the seconds that installing another takes.
    own_pip = ["--without-pip"] if importlib.util.find_spec("pip") else []
    await _run(sys.executable, "-m", "venv", "--clear", *own_pip, str(folder))
    inherited = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    links = (f"import site; site.addsitedir({path!r})\n" for path in inherited)
    (packages / "worker.pth").write_text("".join(links))
    (listed := folder / "requirements.txt").write_text("\n".join(requirements))
    quietly = "--no-input", "--disable-pip-version-check", "-q"
    await _run(str(folder / "bin" / "python"), "-m", "pip", "install", *quietly, "-r", str(listed))


async def _run(*command: str) -> None:
    with anyio.move_on_after(_PIP_TIMEOUT_S):
        # Elsewhere, `-m` could find a user's own pip.py or venv.py first.
        ended = await anyio.run_process(command, check=False, cwd="/")
        if not ended.returncode:
            return
        said = (ended.stderr or ended.stdout).decode(errors="replace").strip()[-2000:]
        raise MiniserveError(f"runtime_env: `{' '.join(command[2:4])}` failed:\n{said}")
    raise MiniserveError(f"runtime_env: pip took over {_PIP_TIMEOUT_S} s.")
