"""Takes the snapshot of an application on the machine that has its code. No user code is run.

The command line imports this module, and must start quickly. So it does not import `spec.Source`,
which needs pydantic, and gives the fields of one as a dictionary.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from miniserve.app import archive
from miniserve.app.snapshot import own_code
from miniserve.app.snapshot.scan import ImportScan
from miniserve.app.uris import is_uri
from miniserve.exceptions import ConfigError

NO_EXTRAS_WARNING = (
    "the instance runs an earlier release of miniserve, which keeps only the application's folder. "
    "Its replicas read the rest of your code from their node's disk."
)

# These are part of miniserve, so there is no code to copy, even when it runs from a clone.
_OWN_BUILDERS = ("miniserve.llm", "ray.serve.llm")


class Capture:
    """A snapshot that is being taken."""

    def __init__(self, folder: str, sys_path: Sequence[str]) -> None:
        self.source: dict[str, Any] = {"folder": folder, "cwd": os.getcwd(), "sys_path": sys_path}
        """The fields of the Source that describes it."""
        self.blobs: list[bytes] = []
        self.files: set[str] = set()
        """The original paths of the files in the blobs."""
        self.warnings: list[str] = []
        self._working_dir: str | None = None

    def add_folder(
        self, folder: str, *, is_working_dir: bool = False, excludes: Sequence[str] = ()
    ) -> None:
        """Add the application's folder. Raises ConfigError if it is missing or too large."""
        data = archive.pack(folder, is_working_dir=is_working_dir, excludes=excludes)
        self.blobs.append(data)
        self.files.update(os.path.join(folder, name) for name in archive.names_in(data))
        self.source.update(folder=folder, archive=archive.blob_name(data))
        if is_working_dir:
            self.source["is_working_dir"] = True
            self._working_dir = folder

    def add_imported_code(self, modules: Iterable[str]) -> None:
        """Add the own code that `modules` and the folder's files import, directly or not."""
        folders = [self.source["folder"], *own_code.leading_own_entries(self.source["sys_path"])]
        scan = ImportScan(list(filter(None, folders)), self.files.__contains__, self._working_dir)
        scan.run(modules, sources=self.files)
        self.warnings += sorted(scan.warnings)
        self.source["extras_changed_at"] = scan.extra.changed_at()
        if scan.extra:
            data = scan.extra.pack()
            self.blobs.append(data)
            self.files.update(scan.extra.files)
            self.source["extra_archives"] = [archive.blob_name(data)]


def capture_app(
    app: Mapping[str, Any], folders: Sequence[str], python_path: Sequence[str] = ()
) -> Capture:
    """Take the snapshot of one application of a config.

    Its folder is the working_dir, or else the first of `folders` and `python_path` that has the
    application's module. There is none if the module is installed.
    """
    folders = [*folders, *python_path]
    runtime_env = app.get("runtime_env", {})
    working_dir = runtime_env.get("working_dir")
    if working_dir and is_uri(working_dir):
        capture = _capture_remote(app, working_dir, folders, python_path)
    else:
        capture = _capture_local(app, working_dir, folders, python_path)
    for entry in runtime_env.get("py_modules", []):
        from miniserve.app.snapshot.py_modules import pack_module

        data = pack_module(entry if is_uri(entry) else resolve_path(entry, folders))
        capture.blobs.append(data)
        capture.source.setdefault("py_modules", []).append(archive.blob_name(data))
    return capture


def _capture_remote(
    app: Mapping[str, Any], uri: str, folders: Sequence[str], python_path: Sequence[str]
) -> Capture:
    from miniserve.app.snapshot import remote

    path = remote.local_path(uri)
    if path is not None and os.path.isdir(path):
        return _capture_local(app, path, [path, *folders], python_path)
    with tempfile.TemporaryDirectory() as scratch:
        remote.fetch(uri, Path(scratch).resolve())
        folder = str(remote.without_top_folder(Path(scratch).resolve()))
        capture = _capture_local(app, folder, [folder, *folders], python_path)
    capture.files = {file for file in capture.files if not file.startswith(folder)}
    return capture


def _capture_local(
    app: Mapping[str, Any],
    working_dir: str | None,
    folders: Sequence[str],
    python_path: Sequence[str],
) -> Capture:
    runtime_env = app.get("runtime_env", {})
    pip = runtime_env.get("pip", [])
    if isinstance(pip, str):
        pip = _read_requirements(resolve_path(pip, folders))
    capture = Capture(folders[0], python_path)
    capture.source["pip"] = pip

    folder: str | None
    if working_dir:
        folder = resolve_path(working_dir, folders)
    elif app["import_path"].startswith(_OWN_BUILDERS):
        return capture
    else:
        folder = _find_module_folder(app["import_path"], folders)
    if folder is not None:
        excludes = [*runtime_env.get("excludes", []), *_keys_file_patterns(app, folder, folders)]
        capture.add_folder(folder, is_working_dir=bool(working_dir), excludes=excludes)
    module, _, _ = app["import_path"].partition(":")
    capture.add_imported_code([module])
    return capture


def _keys_file_patterns(app: Mapping[str, Any], folder: str, folders: Sequence[str]) -> list[str]:
    """A pattern that keeps the application's API keys out of the copy of its folder."""
    if not app.get("api_keys_file"):
        return []
    path = os.path.realpath(resolve_path(app["api_keys_file"], folders))
    relative = os.path.relpath(path, os.path.realpath(folder))
    return ["/" + re.sub(r"[*?[\\ ]", r"\\\g<0>", relative)]


def python_path() -> list[str]:
    """The folders in this process's PYTHONPATH."""
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return [os.path.abspath(entry) for entry in entries if entry]


def resolve_path(name: str, folders: Sequence[str]) -> str:
    """Make a config's path absolute, in the first folder that has it, or else in the first."""
    paths = [os.path.join(folder, os.path.expanduser(name)) for folder in folders]
    for path in paths:
        if os.path.exists(path):
            return os.path.abspath(path)
    return os.path.abspath(paths[0])


def _read_requirements(path: str) -> list[str]:
    try:
        return Path(path).read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"pip is neither a list nor a file to read: {error}") from None


def _find_module_folder(import_path: str, folders: Sequence[str]) -> str | None:
    """Return the first folder that has the top-level module or package of the import path."""
    top_level = re.split("[.:]", import_path)[0]
    if not top_level:
        return None
    for folder in folders:
        path = os.path.join(folder, top_level)
        if os.path.isdir(path) or os.path.isfile(f"{path}.py"):
            return os.path.dirname(path)
    return None
