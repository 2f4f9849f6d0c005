"""An import hook that takes an application's Python files from its snapshot and not from the disk.

A replica may start long after the deploy, when the files have been edited or deleted, and it must
still run the code of its own version. Each module keeps its original path as `__file__`, so that it
can open the data files beside it, which are not in the snapshot.
"""

import importlib.util
import linecache
import os
import sys
import zipfile
from importlib import machinery
from types import CodeType, ModuleType


def install(folder: str, archive: str) -> None:
    """From here on, import the Python files below `folder` from the zip file at `archive`."""
    snapshot = _Snapshot(folder, archive)
    sys.path_hooks.insert(0, snapshot.path_hook)
    sys.path_importer_cache.clear()


class _Snapshot:
    """The archived files, by the absolute paths that they had when the snapshot was taken."""

    def __init__(self, folder: str, archive: str) -> None:
        self._zip = zipfile.ZipFile(archive)
        self.files = {os.path.join(folder, name): name for name in self._zip.namelist()}
        """From a file's original path to its name in the zip."""
        self.folders = {folder}
        for path in self.files:
            parent = os.path.dirname(path)
            while parent not in self.folders:
                self.folders.add(parent)
                parent = os.path.dirname(parent)

    def path_hook(self, path: str) -> "_Finder":
        """Return the finder for an entry of `sys.path`. ImportError passes it to the next hook."""
        folder = os.path.abspath(path)
        if folder not in self.folders:
            raise ImportError("not in the snapshot")
        return _Finder(self, folder)

    def read(self, path: str) -> bytes:
        return self._zip.read(self.files[path])


class _Finder(machinery.FileFinder):
    """Finds the modules of one folder: Python files in the snapshot, and extensions on the disk."""

    def __init__(self, snapshot: _Snapshot, path: str) -> None:
        super().__init__(path, (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES))
        self._snapshot = snapshot

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        disk_spec = super().find_spec(name, target)
        if disk_spec is not None and disk_spec.loader is not None:
            return disk_spec  # An extension module.

        _, _, short_name = name.rpartition(".")
        stem = os.path.join(self.path, short_name)
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if path in self._snapshot.files:
                loader = _Loader(name, path, self._snapshot.read(path))
                return importlib.util.spec_from_file_location(name, path, loader=loader)

        # What remains is a namespace package: a folder on the disk, or one only in the snapshot.
        if disk_spec is not None:
            return disk_spec
        if stem not in self._snapshot.folders:
            return None
        namespace_spec = machinery.ModuleSpec(name, loader=None)
        namespace_spec.submodule_search_locations = [stem]
        return namespace_spec


class _Loader(machinery.SourceFileLoader):
    """Loads one module from its archived source. It neither reads nor writes `.pyc` files."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        if path == self.path:
            return self._source
        return super().get_data(path)

    def get_code(self, name: str | None) -> CodeType:
        code = compile(self._source, self.path, "exec", dont_inherit=True)
        # Give tracebacks the archived lines. An entry without a modification time is never
        # replaced by the file on the disk.
        text = importlib.util.decode_source(self._source)
        lines = [f"{line}\n" for line in text.split("\n")]
        modified_at = None
        linecache.cache[self.path] = (len(self._source), modified_at, lines, self.path)
        return code
