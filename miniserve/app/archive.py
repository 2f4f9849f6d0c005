"""Takes a snapshot of an application's folder, as a zip file.

With its snapshot, a version can start again after its files have changed, or on another node. The
zip's hash is part of the version, so equal files must give equal bytes, in every release.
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
from typing import Any, NamedTuple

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
_OWN_PACKAGE = os.path.realpath(Path(__file__).parents[1])


class _File(NamedTuple):
    path: str
    is_executable: bool


def blob_name(data: bytes) -> str:
    """Return the name under which these bytes are stored: their hash."""
    return hashlib.sha256(data).hexdigest()


def resolve_path(name: str, folders: Sequence[str]) -> str:
    """Make a config's path absolute, in the first folder that has it, or else in the first."""
    paths = [os.path.join(folder, os.path.expanduser(name)) for folder in folders]
    for path in paths:
        if os.path.exists(path):
            return os.path.abspath(path)
    return os.path.abspath(paths[0])


def capture(
    app: Mapping[str, Any], folders: Sequence[str], keep: Callable[[bytes], object]
) -> dict[str, Any]:
    """Take the snapshot of one application of a config, and return the fields of its `Source`.

    The snapshot is of the working_dir, or else of the first of `folders` that has the application's
    module. `keep` is called to store it. An installed module needs no snapshot.
    """
    runtime_env = app.get("runtime_env", {})
    pip = runtime_env.get("pip", [])
    if isinstance(pip, str):
        pip = _read_requirements(resolve_path(pip, folders))
    source = {"folder": folders[0], "cwd": os.getcwd(), "pip": pip}

    working_dir = runtime_env.get("working_dir")
    folder: str | None
    if working_dir:
        folder = resolve_path(working_dir, folders)
        source["is_working_dir"] = True
    else:
        folder = _find_module_folder(app["import_path"], folders)
    if folder is None:
        return source

    data = pack(folder, is_working_dir=bool(working_dir))
    keep(data)
    source["folder"] = folder
    source["archive"] = blob_name(data)
    return source


def pack(folder: str, *, is_working_dir: bool = False) -> bytes:
    """Return a zip of the folder's Python files, or of all the files of a working_dir.

    Raises ConfigError if the folder is missing or too large.
    """
    if not os.path.isdir(folder):
        raise ConfigError(f"there is no folder {folder}.")
    files = _list_files(folder, is_working_dir)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        # A fixed order, ZipInfo's fixed date and only two modes keep the bytes reproducible.
        for file in sorted(files):
            info = zipfile.ZipInfo(os.path.relpath(file.path, folder))
            mode = 0o755 if file.is_executable else 0o644
            info.external_attr = mode << _MODE_SHIFT
            # What cannot be read here could not be imported or opened either.
            with contextlib.suppress(FileNotFoundError, PermissionError, UnicodeError):
                info.filename.encode()  # Fails before anything is written, if it is not UTF-8.
                archive.writestr(info, Path(file.path).read_bytes())
    return buffer.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    """Extract a zip from `pack` into a new folder, with the modes of its files."""
    folder.mkdir()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for info in archive.infolist():
            path = archive.extract(info, folder)
            os.chmod(path, info.external_attr >> _MODE_SHIFT)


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


def _list_files(folder: str, is_working_dir: bool) -> list[_File]:
    """List the files for a snapshot. Raises ConfigError as soon as they exceed a limit."""
    if is_working_dir:
        max_bytes = MAX_WORKING_DIR_BYTES
        kind = "files"
    else:
        max_bytes = MAX_SOURCE_BYTES
        kind = "Python files"
    files = []
    total_bytes = 0
    for entry in _walk(folder, visited={_OWN_PACKAGE}):
        with contextlib.suppress(OSError):  # For example, an editor has just removed the file.
            if entry.name.endswith(".py") or (is_working_dir and not _is_serve_config(entry)):
                status = entry.stat()
                is_executable = is_working_dir and bool(status.st_mode & stat.S_IXUSR)
                files.append(_File(entry.path, is_executable))
                total_bytes += status.st_size
        if len(files) > MAX_FILES or total_bytes > max_bytes:
            raise ConfigError(
                f"{folder} holds more than {MAX_FILES:,} {kind} or {max_bytes // _MEGABYTE} MB of "
                "them, and every version keeps a copy. Give the app a folder of its own."
            )
    return files


def _is_serve_config(entry: os.DirEntry[str]) -> bool:
    """True for a miniserve config file.

    A snapshot leaves these out. Otherwise, changing a replica count would make a new version.
    """
    if not entry.name.endswith((".yaml", ".yml")) or entry.stat().st_size > _MAX_CONFIG_BYTES:
        return False
    text = Path(entry).read_text("utf-8-sig", errors="replace")
    lists_applications = text.startswith("applications:") or "\napplications:" in text
    return lists_applications and "import_path:" in text


def _walk(folder: str, visited: set[str]) -> Iterator[os.DirEntry[str]]:
    """Yield the files below `folder`, following symlinks. `visited` has the real paths to skip."""
    visited.add(os.path.realpath(folder))
    try:
        # Symlinks go last, so that a folder beside a link to it is archived under its own name.
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError:
        return
    for entry in entries:
        # `entry.is_file` needs no system call, which counts in a folder of a million images. But
        # it raises on a symlink that loops.
        is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
        if is_file:
            yield entry
        elif _is_app_folder(entry) and os.path.realpath(entry) not in visited:
            yield from _walk(entry.path, visited)


def _is_app_folder(entry: os.DirEntry[str]) -> bool:
    """True for a folder, unless it is hidden or holds caches, packages or miniserve's state."""
    if not os.path.isdir(entry) or entry.name.startswith(".") or entry.name in _SKIPPED_FOLDERS:
        return False
    return not any(os.path.exists(os.path.join(entry, name)) for name in _SKIPPED_FOLDER_MARKERS)
