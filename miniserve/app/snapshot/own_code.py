"""Tells the user's own code from installed libraries.

A version covers the user's own code. A library is whatever each node must have by itself: the
standard library, a package that an installer copied into place, and miniserve, however it is
installed. The source of an editable install is the user's own code.
"""

import functools
import glob
import itertools
import os
import site
import sysconfig
from collections.abc import Iterable
from pathlib import Path

MINISERVE_FOLDER = os.path.realpath(Path(__file__).parents[2])

_SITE_FOLDER_NAMES = frozenset({"site-packages", "dist-packages"})
_CACHED_PLACES = 10_000


def is_own_path(path: str) -> bool:
    """True if this file or folder is not part of a library. It need not exist.

    The answer is the same in every environment of a machine, so the path may be another Python's.
    """
    return _is_own_place(os.path.abspath(path))


@functools.lru_cache(_CACHED_PLACES)
def _is_own_place(path: str) -> bool:
    parent, name = os.path.split(path)
    if not name:
        return True
    if not _is_own_place(parent) or name in _installed_names(parent):
        return False
    return name.endswith(".py") or not _holds_only_libraries(Path(path))


def leading_own_entries(search_path: Iterable[str]) -> list[str]:
    """The entries of a `sys.path` that come before the first one with libraries."""
    return list(itertools.takewhile(lambda entry: not is_library_folder(entry), search_path))


def is_library_folder(entry: str) -> bool:
    """True for an entry of `sys.path` that has libraries, as after `pip install --target`."""
    return not is_own_path(entry) or bool(_installed_names(os.path.abspath(entry)))


def is_standard_library_folder(entry: str) -> bool:
    """True for an entry of `sys.path` that has a part of this Python's standard library."""
    path = Path(entry)
    if not _SITE_FOLDER_NAMES.isdisjoint(path.parts):
        return False
    return any(path.is_relative_to(folder) for folder in _standard_library())


@functools.cache
def _standard_library() -> tuple[Path, ...]:
    folder = Path(sysconfig.get_path("stdlib"))
    zip_file = folder.with_name(folder.name.replace(".", "") + ".zip")
    return folder, Path(sysconfig.get_path("platstdlib")), zip_file


def _holds_only_libraries(folder: Path) -> bool:
    if os.path.realpath(folder) == MINISERVE_FOLDER:
        return True
    if folder.name in _SITE_FOLDER_NAMES or str(folder) in site.getsitepackages():
        return True
    is_another_pythons = folder.name.startswith("python3") and (folder / "os.py").exists()
    is_standard_zip = folder.match("lib*/python3*.zip")
    return folder in _standard_library() or is_another_pythons or is_standard_zip


@functools.lru_cache(_CACHED_PLACES)
def _installed_names(folder: str) -> frozenset[str]:
    """The files and folders that an installer has put directly into `folder`."""
    names: set[str] = set()
    for info_folder in glob.glob("*.dist-info", root_dir=folder):
        record = Path(folder, info_folder, "RECORD")
        if not record.is_file():
            continue
        lines = record.read_text(errors="replace").splitlines()
        paths = [line.partition(",")[0] for line in lines]
        names.update(path.partition("/")[0] for path in paths)
    return frozenset(names - {"", os.pardir})
