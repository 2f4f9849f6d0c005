"""Virtual environments for the `pip` packages of a `runtime_env`.

Each is named by a hash of its requirements and is built once. Its own packages come first on
`sys.path`, followed by all that the worker's Python has.
"""

import contextlib
import fcntl
import importlib.util
import os
import re
import shlex
import site
import sys
import sysconfig
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

import anyio

from miniserve.exceptions import MiniserveError
from miniserve.spec import digest

_PIP_TIMEOUT_S = 1800
_LOCK_POLL_S = 0.2
_MAX_ERROR_CHARACTERS = 2000
_OPTION_WITH_PATH = re.compile(
    r"(?P<option>-[rcef]|--(?:requirement|constraint|editable|find-links))[ =]+(?P<path>.+)"
)


async def python_with(pip: Sequence[str], app_folder: str, cache: Path) -> str:
    """Return an interpreter that has these requirements, and install them first if need be."""
    requirements = [_make_path_absolute(line.strip(), app_folder) for line in pip]
    name = digest(requirements, sys.executable, sys.version, *_included_texts(requirements))
    folder = cache / name
    ready_marker = folder / "ready"
    if not ready_marker.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Other nodes on this machine share the cache.
        async with _file_lock(folder.with_suffix(".lock")):
            if not ready_marker.exists():
                await _create(folder)
                await _install(folder, requirements)
                ready_marker.touch()
    return _python_in(folder)


def _python_in(folder: Path) -> str:
    return str(folder / "bin" / "python")


def _make_path_absolute(line: str, app_folder: str) -> str:
    """Resolve a relative path in a line of requirements against the application's folder."""
    match = _OPTION_WITH_PATH.fullmatch(line)
    if match:
        path = os.path.join(app_folder, match["path"])
        if os.path.exists(path):
            return f"{match['option']} {shlex.quote(os.path.normpath(path))}"
    is_local_package = line.endswith((".whl", ".tar.gz")) and ":" not in line
    if line.startswith(".") or is_local_package:
        return os.path.normpath(os.path.join(app_folder, line))
    return line


def _included_texts(requirements: list[str]) -> list[str]:
    """The contents of the files that `-r` includes, so that editing one changes the hash."""
    paths = [shlex.split(line)[1] for line in requirements if line.startswith(("-r /", "-r '/"))]
    return [Path(path).read_text(errors="replace") for path in paths]


@contextlib.asynccontextmanager
async def _file_lock(path: Path) -> AsyncIterator[None]:
    """Hold an exclusive lock. It is polled for, since a blocking wait could not be cancelled."""
    with path.open("w") as lock:
        while True:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                await anyio.sleep(_LOCK_POLL_S)
        yield


async def _create(folder: Path) -> None:
    """Make an empty environment that also sees the worker's packages."""
    options = ["--clear"]
    if importlib.util.find_spec("pip"):
        options.append("--without-pip")  # Using the worker's pip saves a few seconds.
    await _run_module(sys.executable, "venv", *options, str(folder))

    inherited = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        inherited = [site.getusersitepackages(), *inherited]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    site_packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    Path(site_packages, "worker.pth").write_text("".join(lines))


async def _install(folder: Path, requirements: list[str]) -> None:
    file = folder / "requirements.txt"
    file.write_text("\n".join(requirements))
    quietly = ["--no-input", "--disable-pip-version-check", "-q"]
    await _run_module(_python_in(folder), "pip", "install", *quietly, "-r", str(file))


async def _run_module(python: str, module: str, *arguments: str) -> None:
    """Run `python -m module`, and raise MiniserveError with the end of its output if it fails."""
    command = [python, "-m", module, *arguments]
    with anyio.move_on_after(_PIP_TIMEOUT_S) as timeout:
        # In another folder, `-m` could find a user's own pip.py or venv.py first.
        process = await anyio.run_process(command, check=False, cwd="/")
    if timeout.cancelled_caught:
        raise MiniserveError(f"runtime_env: pip took over {_PIP_TIMEOUT_S} s.")
    if process.returncode != 0:
        output = (process.stderr or process.stdout).decode(errors="replace").strip()
        raise MiniserveError(
            f"runtime_env: `{module} {arguments[0]}` failed:\n{output[-_MAX_ERROR_CHARACTERS:]}"
        )
