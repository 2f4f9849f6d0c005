"""Importing from a snapshot."""

import importlib
import importlib.machinery as machinery
import importlib.util
import linecache
import os
import zipfile
from types import CodeType, ModuleType


class _Snapshot:
    """Serves the archived files under their original paths, so data beside them still opens."""

    def __init__(self, folder: str, archive: str) -> None:
        self._zip = zipfile.ZipFile(archive)
        self.files = {os.path.join(folder, name): name for name in self._zip.namelist()}
        self.folders = {folder}
        for path in self.files:
            while (path := os.path.dirname(path)) not in self.folders:
                self.folders.add(path)

    def finder(self, path: str) -> "_Finder":
        if os.path.abspath(path) not in self.folders:
            raise ImportError("not in the snapshot")
        return _Finder(self, os.path.abspath(path))

    def read(self, path: str) -> bytes:
        return self._zip.read(self.files[path])


class _Finder(machinery.FileFinder):
    """Python files come from the snapshot, and extension modules still from the disk."""

    def __init__(self, snapshot: _Snapshot, path: str) -> None:
        super().__init__(path, (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES))
        self._snapshot = snapshot

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        stem = os.path.join(self.path, name.rpartition(".")[2])
        on_disk = super().find_spec(name, target)
        if on_disk and on_disk.loader:
            return on_disk
        for path in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
            if path in self._snapshot.files:
                loader = _Loader(name, path, self._snapshot.read(path))
                return importlib.util.spec_from_file_location(name, path, loader=loader)
        if on_disk or stem not in self._snapshot.folders:
            return on_disk
        namespace = machinery.ModuleSpec(name, None)
        namespace.submodule_search_locations = [stem]
        return namespace


class _Loader(machinery.SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_data(self, path: str) -> bytes:
        return self._source if path == self.path else super().get_data(path)

    def get_code(self, name: str | None) -> CodeType:
        code = compile(self._source, self.path, "exec", dont_inherit=True)
        # Without a modification time, tracebacks never go back to the file on the disk.
        lines = [f"{line}\n" for line in importlib.util.decode_source(self._source).split("\n")]
        linecache.cache[self.path] = (len(self._source), None, lines, self.path)
        return code
