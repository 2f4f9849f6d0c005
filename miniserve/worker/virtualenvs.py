"""Virtual environments for the `pip` packages of a `runtime_env`.

Each is named by a hash of its requirements and is built once. Its own packages come first on
`sys.path`, followed by all that the worker's Python has.
"""

import contextlib
import fcntl
import importlib.metadata
import importlib.util
import os
import shlex
import site
import sys
import sysconfig
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.exceptions import MiniserveError
from miniserve.spec import digest
from miniserve.worker import variables
from miniserve.worker.requirements import Requirements
from miniserve.worker.spawner import ProcessSetup

_PIP_TIMEOUT_S = 1800
_LOCK_POLL_S = 0.2
_MAX_ERROR_CHARACTERS = 2000
_MIN_SECRET_CHARACTERS = 4
"""Hiding a shorter value, such as "1", would make pip's output unreadable."""
_RAY_APP_FOLDER = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"
"""Requirements that were written for Ray name the application's folder by this variable."""


async def with_packages(
    setup: ProcessSetup,
    pip: Sequence[str],
    env_var_names: Sequence[str],
    app_folder: str,
    cache: Path,
) -> ProcessSetup:
    """Return `setup` with an environment that has these requirements, installed if need be."""
    pip_variables = {**os.environ, _RAY_APP_FOLDER: app_folder, **setup.variables}
    requirements = Requirements(pip, app_folder, pip_variables)
    own_variables = {name: setup.variables[name] for name in env_var_names}
    folder = cache / _name_of(requirements, own_variables)

    installed_marker = folder / "ready"
    commands_marker = folder / "has-commands"  # An earlier release wrote only the other marker.
    if not commands_marker.exists():
        cache.mkdir(parents=True, exist_ok=True)
        # Other nodes on this machine share the cache.
        async with _file_lock(folder.with_suffix(".lock")):
            if not installed_marker.exists():
                await _create(folder)
                secrets = own_variables | requirements.used_variables
                await _install(folder, requirements, setup.folder, pip_variables, secrets)
                installed_marker.touch()
            await anyio.to_thread.run_sync(_add_inherited_commands, folder)
            commands_marker.touch()
    activation = variables.for_virtualenv(str(folder), os.environ | setup.variables)
    return ProcessSetup(_python_in(folder), setup.folder, {**setup.variables, **activation})


def _name_of(requirements: Requirements, own_variables: Mapping[str, str]) -> str:
    """A hash of what decides the packages. Other `env_vars` can change without a new install."""
    parts: list[object] = [requirements.lines, sys.executable, sys.version]
    parts += requirements.included_texts
    deciding = dict(requirements.used_variables)
    for name, value in own_variables.items():
        # pip does not install a package that it finds on PYTHONPATH.
        if name.startswith("PIP_") or name == "PYTHONPATH":
            deciding[name] = value
    if deciding:
        parts.append(deciding)
    return digest(*parts)


def _python_in(folder: Path) -> str:
    return str(folder / "bin" / "python")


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
    await _run_module(sys.executable, ["venv", *options, str(folder)], "/", os.environ, secrets={})

    inherited = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        inherited = [site.getusersitepackages(), *inherited]
    lines = [f"import site; site.addsitedir({path!r})\n" for path in inherited]
    site_packages = sysconfig.get_path("purelib", "venv", {"base": str(folder)})
    Path(site_packages, "worker.pth").write_text("".join(lines))


async def _install(
    folder: Path,
    requirements: Requirements,
    cwd: str | None,
    env: Mapping[str, str],
    secrets: Mapping[str, str],
) -> None:
    file = folder / "requirements.txt"
    file.write_text("\n".join(requirements.lines))
    quietly = ["--no-input", "--disable-pip-version-check", "-q"]
    arguments = ["pip", "install", *quietly, "-r", str(file)]
    await _run_module(_python_in(folder), arguments, cwd or "/", env, secrets)


def _add_inherited_commands(folder: Path) -> None:
    """Make the commands of the worker's packages, `pip` among them, run in this environment."""
    for entry in importlib.metadata.entry_points(group="console_scripts"):
        script = folder / "bin" / entry.name
        if script.exists():
            continue
        code = (
            f"import pkgutil, sys; sys.argv[0] = {str(script)!r}; "
            f"sys.exit(pkgutil.resolve_name('{entry.module}:{entry.attr}')())"
        )
        # Through a shell, because a `#!` line cannot hold a path that is long or has spaces.
        command = shlex.join([_python_in(folder), "-P", "-c", code])
        script.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        script.chmod(0o755)


async def _run_module(
    python: str, arguments: list[str], cwd: str, env: Mapping[str, str], secrets: Mapping[str, str]
) -> None:
    """Run `python -m`, and raise MiniserveError with the end of its output if it fails."""
    # -P: a user's own pip.py in the working folder must not replace pip.
    command = [python, "-P", "-m", *arguments]
    with anyio.move_on_after(_PIP_TIMEOUT_S) as timeout:
        process = await anyio.run_process(command, check=False, cwd=cwd, env=dict(env))
    if timeout.cancelled_caught:
        raise MiniserveError(f"runtime_env: pip took over {_PIP_TIMEOUT_S} s.")
    if process.returncode != 0:
        output = (process.stderr or process.stdout).decode(errors="replace").strip()
        shown = _hide(secrets, output)[-_MAX_ERROR_CHARACTERS:]
        raise MiniserveError(f"runtime_env: `{' '.join(arguments[:2])}` failed:\n{shown}")


def _hide(secrets: Mapping[str, str], text: str) -> str:
    """Replace the value of each of these variables with its placeholder."""
    longest_first = sorted(secrets, key=lambda name: len(secrets[name]), reverse=True)
    for name in longest_first:
        if len(secrets[name]) >= _MIN_SECRET_CHARACTERS:
            text = text.replace(secrets[name], f"${{{name}}}")
    return text
