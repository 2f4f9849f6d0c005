"""A copy of an app's folder, so that a version can start again after its files have changed."""

import contextlib
import hashlib
import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from miniserve.exceptions import ConfigError

MAX_FILES = 10_000
MAX_SOURCE_BYTES = 64 * 2**20
MAX_WORKING_DIR_BYTES = 512 * 2**20

_NOT_THE_APP = {"__pycache__", "node_modules", "site-packages"}
_OWN_PACKAGE = os.path.realpath(Path(__file__).parents[1])


def blob_name(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def resolve_path(name: str, folders: Sequence[str]) -> str:
    """A path that a config gives, in the first of the folders to have it."""
    paths = [os.path.join(folder, os.path.expanduser(name)) for folder in folders]
    return os.path.abspath(next(filter(os.path.exists, paths), paths[0]))


def capture(
    app: Mapping[str, Any], folders: Sequence[str], keep: Callable[[bytes], object]
) -> dict[str, Any]:
    """The fields of the Source of one application of a config. `keep` stores its archive.

    The app's folder is its working_dir, or else the first of `folders` that has its module.
    An installed module needs no archive.
    """
    env = app.get("runtime_env", {})
    source = {"folder": folders[0], "cwd": os.getcwd(), "pip": env.get("pip", [])}
    if isinstance(source["pip"], str):
        try:
            listed = Path(resolve_path(source["pip"], folders))
            source["pip"] = listed.read_text("utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"pip is neither a list nor a file to read: {error}") from None
    top = re.split("[.:]", app["import_path"])[0]
    owners = [os.path.join(folder, top) for folder in folders]
    owners = [path for path in owners if os.path.isdir(path) or os.path.isfile(f"{path}.py")]
    if env.get("working_dir"):
        source |= {"folder": resolve_path(env["working_dir"], folders), "is_working_dir": True}
    elif owners and top:
        source["folder"] = os.path.dirname(owners[0])
    else:
        return source
    keep(data := pack(source["folder"], is_working_dir="is_working_dir" in source))
    return source | {"archive": blob_name(data)}


def pack(folder: str, *, is_working_dir: bool = False) -> bytes:
    """A zip of the Python files, or of a whole working_dir. Equal files give equal bytes."""
    if not os.path.isdir(folder):
        raise ConfigError(f"there is no folder {folder}.")
    limit = MAX_WORKING_DIR_BYTES if is_working_dir else MAX_SOURCE_BYTES
    files: list[tuple[str, bool]] = []
    size = 0
    for entry in _walk(folder, {_OWN_PACKAGE}):
        with contextlib.suppress(OSError):  # Such as an editor's file that has just gone.
            if entry.name.endswith(".py") or (is_working_dir and not _is_config(entry)):
                size += entry.stat().st_size
                files.append((entry.path, is_working_dir and bool(entry.stat().st_mode & 0o100)))
        if len(files) > MAX_FILES or size > limit:
            what = "files" if is_working_dir else "Python files"
            raise ConfigError(
                f"{folder} holds more than {MAX_FILES:,} {what} or {limit >> 20} MB of them, "
                "and every version keeps a copy. Give the app a folder of its own."
            )
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path, is_program in sorted(files):
            info = zipfile.ZipInfo(os.path.relpath(path, folder))
            info.external_attr = (0o755 if is_program else 0o644) << 16
            # What cannot be read here could not be imported or opened either.
            with contextlib.suppress(FileNotFoundError, PermissionError, UnicodeError):
                info.filename.encode()
                archive.writestr(info, Path(path).read_bytes())
    return buffer.getvalue()


def unpack(data: bytes, folder: Path) -> None:
    folder.mkdir()
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for info in archive.infolist():
            os.chmod(archive.extract(info, folder), info.external_attr >> 16)


def _is_config(entry: os.DirEntry[str]) -> bool:
    """miniserve's own config files are left out, or a change of count would be new code."""
    if not entry.name.endswith((".yaml", ".yml")) or entry.stat().st_size > 2**20:
        return False
    text = Path(entry).read_text("utf-8-sig", errors="replace")
    return "import_path:" in text and "\napplications:" in f"\n{text}"


def _walk(folder: str, visited: set[str]) -> Iterator[os.DirEntry[str]]:
    visited.add(os.path.realpath(folder))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.is_symlink(), entry.name))
    except OSError:
        return
    for entry in entries:
        # Only a link costs a system call, which counts in a folder of a million images.
        if os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
            yield entry
        elif _is_part_of_app(entry) and os.path.realpath(entry) not in visited:
            yield from _walk(entry.path, visited)


def _is_part_of_app(entry: os.DirEntry[str]) -> bool:
    if not os.path.isdir(entry) or entry.name.startswith(".") or entry.name in _NOT_THE_APP:
        return False
    # Virtual environments, conda environments, and miniserve's own state.
    marks = ("pyvenv.cfg", "conda-meta", "instance.lock")
    return not any(os.path.exists(os.path.join(entry, mark)) for mark in marks)
