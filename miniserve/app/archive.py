"""Packs a folder into a zip file, and unpacks it on a node.

The zip's hash is part of a version, so equal files must give equal bytes, in every release.
"""

import contextlib
import hashlib
import io
import os
import re
import stat
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from miniserve.app.snapshot.own_code import MINISERVE_FOLDER
from miniserve.exceptions import ConfigError
from miniserve.instance import home

_MEGABYTE = 2**20

# Every version keeps its snapshot, so these limits stop the copy of, say, a whole home folder.
MAX_FILES = 10_000
MAX_SOURCE_BYTES = 64 * _MEGABYTE
MAX_WORKING_DIR_BYTES = 512 * _MEGABYTE

# A larger YAML file is taken for data, and is not read to see whether it is a config.
_MAX_CONFIG_BYTES = _MEGABYTE
# A zip entry keeps its Unix file mode in the high 16 bits of `external_attr`.
_MODE_SHIFT = 16

_SKIPPED_FOLDERS = {"__pycache__", "node_modules", "site-packages"}
# A folder that has one of these is a virtual environment, a conda environment or a MINISERVE_HOME.
_SKIPPED_FOLDER_MARKERS = ("pyvenv.cfg", "conda-meta", home.LOCK_FILE)
# In a worktree or a submodule, this is a file, which has the path of that one checkout.
_GIT_FILE = ".git"
# A bare `.so` may be any shared library, so it is copied only if an import statement names it.
_TAGGED_EXTENSION = re.compile(r"\.(cpython-[\w-]+|abi3)\.so$")


class File(NamedTuple):
    """A file on this machine."""

    path: str
    is_executable: bool = False


class Link(NamedTuple):
    """A symlink to a folder of the same archive. The target is relative to the link's folder."""

    target: str


Entry = File | Link | str
"""What goes into a zip under one name. A string is the text of a file."""


def blob_name(data: bytes) -> str:
    """Return the name under which these bytes are stored: their hash."""
    return hashlib.sha256(data).hexdigest()


def pack(folder: str, *, is_working_dir: bool = False, excludes: Sequence[str] = ()) -> bytes:
    """Return a zip of the folder's Python files, or of all the files of a working_dir.

    `excludes` has gitignore patterns. Raises ConfigError if the folder is missing or too large.
    """
    if not os.path.isdir(folder):
        raise ConfigError(f"there is no folder {folder}.")
    if is_working_dir:
        return write_zip(_Walk(folder, _WORKING_DIR, excludes).list_entries())
    return write_zip(_Walk(folder, _PYTHON_FILES, excludes).list_entries())


def list_package(folder: str) -> dict[str, File | Link]:
    """A package's modules, by their absolute paths. Raises ConfigError if it is too large."""
    entries = _Walk(folder, _MODULES, excludes=()).list_entries()
    return {os.path.join(folder, name): entry for name, entry in entries.items()}


def write_zip(entries: Mapping[str, Entry]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # A fixed order, ZipInfo's fixed date and only three modes keep the bytes reproducible.
        for name in sorted(entries):
            # What cannot be read here could not be imported or opened either.
            with contextlib.suppress(FileNotFoundError, PermissionError, UnicodeError):
                name.encode()  # Fails before anything is written, if it is not UTF-8.
                mode, data = _mode_and_data(entries[name])
                info = zipfile.ZipInfo(name)
                info.external_attr = mode << _MODE_SHIFT
                archive.writestr(info, data)
    return buffer.getvalue()


def _mode_and_data(entry: Entry) -> tuple[int, bytes]:
    if isinstance(entry, str):
        return 0o644, entry.encode()
    if isinstance(entry, Link):
        return stat.S_IFLNK | 0o755, entry.target.encode()
    data = Path(entry.path).read_bytes()
    if entry.is_executable:
        return 0o755, data
    return 0o644, data


def names_in(data: bytes) -> list[str]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return archive.namelist()


def without_git_files(data: bytes) -> bytes:
    """Return the zip that `pack` makes today, for one in which an earlier release kept `.git`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w") as new:
        for info in old.infolist():
            if os.path.basename(info.filename) != _GIT_FILE:
                new.writestr(info, old.read(info))
    return buffer.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    """Extract a zip into a folder, with its links and the modes of its files."""
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for info in archive.infolist():
            mode = info.external_attr >> _MODE_SHIFT
            if stat.S_ISLNK(mode):
                _make_link(folder, info.filename, archive.read(info).decode())
            else:
                os.chmod(archive.extract(info, folder), mode)


def _make_link(folder: Path, name: str, target: str) -> None:
    link = folder / name
    for path in (link, link.parent / target):
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ConfigError(f"the link {name!r} to {target!r} leaves the application's folder.")
    link.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):  # Another archive of the snapshot has this path.
        link.symlink_to(target)


class _Selection(NamedTuple):
    """The files that one kind of archive takes."""

    noun: str
    is_wanted: Callable[[os.DirEntry[str]], bool]
    max_bytes: int = MAX_SOURCE_BYTES
    keeps_modes: bool = False


class _Walk:
    """One walk through a folder. It follows symlinks, and enters each folder once."""

    def __init__(self, root: str, selection: _Selection, excludes: Sequence[str]) -> None:
        self._root = root
        self._selection = selection
        self._is_excluded = _matcher(excludes)
        self._entered: dict[str, str] = {}
        """From the real path of each folder to its path below the root."""
        self._links: dict[str, str] = {}
        """From the second path by which a folder was reached to the first."""

    def list_entries(self) -> dict[str, File | Link]:
        """The entries by their paths below the root. Raises ConfigError once they pass a limit."""
        selection = self._selection
        entries: dict[str, File | Link] = {}
        total_bytes = 0
        for name, entry in self._walk(self._root, prefix=""):
            with contextlib.suppress(OSError):  # For example, an editor has just removed the file.
                if selection.is_wanted(entry):
                    status = entry.stat()
                    is_executable = selection.keeps_modes and bool(status.st_mode & stat.S_IXUSR)
                    entries[name] = File(entry.path, is_executable)
                    total_bytes += status.st_size
            if len(entries) > MAX_FILES or total_bytes > selection.max_bytes:
                raise ConfigError(
                    f"{self._root} holds more than {MAX_FILES:,} {selection.noun} or "
                    f"{selection.max_bytes // _MEGABYTE} MB of them, and every version keeps a "
                    "copy. Give the app a folder of its own, or list excludes in its runtime_env."
                )
        if self._links:
            folders = {str(parent) for name in entries for parent in Path(name).parents}
            for name, target in self._links.items():
                if target in folders:
                    entries[name] = Link(os.path.relpath(target, Path(name).parent))
        return entries

    def _walk(self, folder: str, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        self._entered[os.path.realpath(folder)] = os.path.normpath(prefix)
        try:
            # Symlinks go last, so that a folder beside a link to it is archived under its own name.
            entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
        except OSError:
            return
        for entry in entries:
            name = prefix + entry.name
            # `entry.is_file` needs no system call, which counts in a folder of a million images.
            # But it raises on a symlink that loops.
            is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
            if is_file:
                if not self._is_excluded(name):
                    yield name, entry
            elif _is_app_folder(entry) and not self._is_excluded(name + os.sep):
                real_path = os.path.realpath(entry)
                if real_path in self._entered:
                    self._links[name] = self._entered[real_path]
                elif real_path != MINISERVE_FOLDER:
                    yield from self._walk(entry.path, name + os.sep)


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """A test of whether gitignore patterns match a path. A folder's path ends with a slash."""
    if not patterns:
        return lambda path: False
    import pathspec

    try:
        return pathspec.GitIgnoreSpec.from_lines(patterns).match_file
    except ValueError as error:
        raise ConfigError(f"excludes should be gitignore patterns: {error}") from None


def _is_python_file(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(".py")


def _is_module_file(entry: os.DirEntry[str]) -> bool:
    return _is_python_file(entry) or bool(_TAGGED_EXTENSION.search(entry.name))


def _is_working_dir_file(entry: os.DirEntry[str]) -> bool:
    return entry.name != _GIT_FILE and not _is_serve_config(entry)


def _is_serve_config(entry: os.DirEntry[str]) -> bool:
    """True for a miniserve config file.

    A snapshot leaves these out. Otherwise, changing a replica count would make a new version.
    """
    if not entry.name.endswith((".yaml", ".yml")) or entry.stat().st_size > _MAX_CONFIG_BYTES:
        return False
    text = Path(entry).read_text("utf-8-sig", errors="replace")
    lists_applications = text.startswith("applications:") or "\napplications:" in text
    return lists_applications and "import_path:" in text


def _is_app_folder(entry: os.DirEntry[str]) -> bool:
    """True for a folder, unless it is hidden or holds caches, packages or miniserve's state."""
    if not os.path.isdir(entry) or entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS:
        return False
    return not any(os.path.exists(os.path.join(entry, name)) for name in _SKIPPED_FOLDER_MARKERS)


_PYTHON_FILES = _Selection("Python files", _is_python_file)
_MODULES = _Selection("modules", _is_module_file)
_WORKING_DIR = _Selection("files", _is_working_dir_file, MAX_WORKING_DIR_BYTES, keeps_modes=True)
