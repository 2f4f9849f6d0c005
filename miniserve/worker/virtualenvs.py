"""Virtual environments for `pip` packages."""

import importlib.util
import os
import re
import shlex
import site
import sys
import sysconfig
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.exceptions import MiniserveError

_PIP_TIMEOUT_S = 1800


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
