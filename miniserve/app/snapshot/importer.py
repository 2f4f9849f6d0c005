"""Makes Python load the user's code from a snapshot's tree, under the paths of the original files.

There are two parts:

- Finding. A path hook serves each folder of the snapshot, whether or not the folder still exists.
- Reading. Python reads all code through `io.open_code`, which is redirected to the copy. That also
  covers code that is loaded by its path, as by `runpy` or `spec_from_file_location`.

Every Python process that a replica starts imports this module, so its own imports must be cheap.
"""

import _io
import filecmp
import importlib.util
import io
import linecache
import os
import pkgutil
import sys
import zipimport
from collections.abc import Iterator
from importlib import machinery
from importlib.machinery import FileFinder, ModuleSpec
from types import ModuleType
from typing import Any

from miniserve.app.snapshot.tree import Tree

NAMED_MODULES_ENTRY = "<miniserve: named modules>"
"""The entry of `sys.path` at which `Tree.modules` are found."""
MODULE_SUFFIXES = tuple(machinery.all_suffixes())

# In Python's own order of precedence.
_LOADERS = (
    (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
    (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
    (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
)


def install(tree: Tree) -> None:
    """From here on, load the snapshot's files from their copies."""
    _redirect_reading(tree)
    sys.path_hooks.insert(0, lambda entry: _finder_for(entry, tree))
    sys.path_importer_cache.clear()
    list_modules: Any = pkgutil.iter_importer_modules  # type: ignore[attr-defined]
    list_modules.register(_FolderFinder, _FolderFinder.iter_modules)


def is_unchanged(path: str, tree: Tree) -> bool:
    """True if a file of the snapshot is also on the disk, with the same bytes."""
    return os.path.isfile(path) and filecmp.cmp(path, tree.place_of(path), shallow=False)


# Reading


def _redirect_reading(tree: Tree) -> None:
    """Redirect a file's source, and its .pyc too, which would otherwise be the original's."""
    import_system: Any = sys.modules["_frozen_importlib_external"]
    open_code = io.open_code
    cache_from_source = import_system.cache_from_source
    path_stats = import_system.SourceFileLoader.path_stats

    def redirect(path: str) -> str:
        if not tree.has_file(path):
            return path
        copy = tree.place_of(path)
        if copy.endswith(".py") and path not in linecache.cache:
            _remember_lines(path, copy)
        return copy

    def open_copy(path: str) -> Any:
        return open_code(redirect(path))

    def cache_of_copy(path: str, *args: Any, **kwargs: Any) -> Any:
        return cache_from_source(redirect(path), *args, **kwargs)

    def stats_of_copy(loader: Any, path: str) -> Any:
        return path_stats(loader, redirect(path))

    io.open_code = open_copy
    _io.open_code = open_copy  # The import system uses this name.
    import_system.cache_from_source = cache_of_copy
    import_system.SourceFileLoader.path_stats = stats_of_copy


def _remember_lines(path: str, copy: str) -> None:
    """Give tracebacks and `inspect` the copy's lines."""
    with open(copy, "rb") as file:
        source = file.read()
    try:
        text = importlib.util.decode_source(source)
    except (SyntaxError, UnicodeError):
        return  # Compiling it gives the better error.
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]
    modified_at = None  # An entry without this time is never replaced by the file on the disk.
    linecache.cache[path] = (len(source), modified_at, lines, path)


# Finding


def _finder_for(entry: str, tree: Tree) -> Any:
    """The path hook. ImportError passes the entry on to the next hook."""
    if entry == NAMED_MODULES_ENTRY:
        return _NamedModulesFinder(tree)
    folder = os.path.abspath(entry)
    if not os.path.isdir(tree.original_cwd):
        folder = os.path.abspath(os.path.join(tree.original_cwd, entry))
    if tree.has_folder(folder):
        return _FolderFinder(folder, tree)
    # This raises ImportError unless the entry is a copied zip file, or a folder inside one.
    return zipimport.zipimporter(tree.place_of(folder))


class _FolderFinder(FileFinder):
    """Finds the modules of one folder: first in the snapshot, and then on the disk."""

    def __init__(self, folder: str, tree: Tree) -> None:
        super().__init__(folder, *_LOADERS)
        self._tree = tree
        self._copies = FileFinder(tree.place_of(folder), *_LOADERS)

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        on_disk = super().find_spec(name)
        copied = self._copies.find_spec(name)
        if on_disk and self._is_uncopied_extension(on_disk):
            return on_disk
        if copied and copied.origin:
            return _spec_of_file(name, self._tree.original_of(copied.origin), self._tree)
        if on_disk and not self._is_undeployed(on_disk):
            return on_disk
        if copied:
            return _spec_of_namespace(name, [os.path.join(self.path, name.rpartition(".")[2])])
        return None

    def _is_uncopied_extension(self, spec: ModuleSpec) -> bool:
        """True for an extension that was built on this node, or that an earlier release omitted."""
        loader = spec.loader
        is_extension = isinstance(loader, machinery.ExtensionFileLoader)
        return is_extension and not self._tree.has_file(str(spec.origin))

    def _is_undeployed(self, spec: ModuleSpec) -> bool:
        """True for a Python file that was added after the deploy, but not by the application."""
        if spec.origin is None or not spec.origin.endswith(".py"):
            return False
        return self._tree.is_complete(self.path) and not self._tree.is_generated(spec.origin)

    def iter_modules(self, prefix: str = "") -> Iterator[tuple[str, bool]]:
        """Yield each module's name and whether it is a package, for `pkgutil.iter_modules`."""
        file_names = os.listdir(self._copies.path)
        if os.path.isdir(self.path):
            file_names += os.listdir(self.path)
        names = {file_name.partition(".")[0] for file_name in file_names}
        for name in sorted(names - {"", "__init__"}):
            spec = self.find_spec(name)
            if spec is not None and spec.loader is not None:
                yield prefix + name, spec.submodule_search_locations is not None


class _NamedModulesFinder:
    """Finds `Tree.modules`, such as editable installs, which this node may not have installed."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        paths = self._tree.modules.get(name, [])
        if paths and paths[0].endswith(MODULE_SUFFIXES):
            return _spec_of_file(name, paths[0], self._tree)
        if any(other.startswith(f"{name}.") for other in self._tree.modules):
            paths = [*paths, NAMED_MODULES_ENTRY]
        if paths:
            return _spec_of_namespace(name, paths)
        return None


def _spec_of_file(name: str, path: str, tree: Tree) -> ModuleSpec | None:
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or not isinstance(spec.loader, machinery.ExtensionFileLoader):
        return spec
    # The system loads an extension, and not `open_code`. The original is preferred while it is
    # unchanged, because it may link to libraries beside it.
    if not tree.has_file(path) or is_unchanged(path, tree):
        return spec
    return importlib.util.spec_from_file_location(
        name, tree.place_of(path), submodule_search_locations=spec.submodule_search_locations
    )


def _spec_of_namespace(name: str, folders: list[str]) -> ModuleSpec:
    spec = ModuleSpec(name, loader=None)
    spec.submodule_search_locations = folders
    return spec
