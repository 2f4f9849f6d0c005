"""Watches the builder's import of an application for own code that the snapshot lacks.

The machine that deploys takes the snapshot without running the code, so it cannot see where a
computed folder or name leads. The builder has read such code from the head's disk, and adds it from
there.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from miniserve.app.snapshot import own_code
from miniserve.app.snapshot.scan import ImportScan
from miniserve.app.snapshot.statements import read_statements
from miniserve.app.snapshot.tree import Tree, is_within

_IMPORT_SYSTEM = (
    "importlib",
    "_frozen_importlib",
    "runpy",
    "pkgutil",
    "zipimport",
    "miniserve.app.libraries.tracking",
)


class ImportWatch:
    """Create it before the import. It leaves an audit hook, so it is only for a builder."""

    def __init__(self, tree: Tree, working_dir: str | None, py_modules: Sequence[str] = ()) -> None:
        """`working_dir` is this node's copy of it, if the application has one."""
        self._tree = tree
        self._working_dir = working_dir
        self._copies = list(filter(None, [working_dir, *py_modules]))
        self._first_path = list(sys.path)
        self._first_modules = set(sys.modules)
        self._files: set[str] = set()
        """Own files that the application has loaded from the disk."""
        self._is_watching = True
        sys.addaudithook(self._on_audit_event)

    def added_folders(self) -> list[str]:
        """What the import has added to `sys.path`, apart from folders of libraries."""
        entries = [one for one in sys.path if isinstance(one, str) and one not in self._first_path]
        return [one for one in map(os.path.abspath, entries) if own_code.is_own_path(one)]

    def scan(self) -> ImportScan:
        """Find what the snapshot lacks. Call this after the import."""
        self._is_watching = False
        search_path = [*self.added_folders(), *own_code.leading_own_entries(self._first_path)]
        scan = ImportScan(search_path, self._needs_no_copy, self._working_dir)
        names = self._loaded_own_modules()
        for folder in filter(None, [self._tree.root, *self._copies]):
            for copy in Path(folder).rglob("*.py"):
                names |= read_statements(str(copy)).names
        scan.run(names, sources=[], files=self._files)
        for name in self._tree.modules:
            scan.extra.modules.pop(name, None)
        return scan

    def _loaded_own_modules(self) -> set[str]:
        """Includes those that a library has imported for the application, as `pickle` does."""
        own_path = list(filter(own_code.is_own_path, self._first_path))
        names = set()
        for name in sys.modules.keys() - self._first_modules:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            top_name, _, _ = name.partition(".")
            if file in self._files or PathFinder.find_spec(top_name, own_path):
                names.add(name)
        return names

    def _needs_no_copy(self, path: str) -> bool:
        if path in self._files:
            return False
        # The head may have an older checkout, with files that the deployed one no longer has.
        if path.endswith(".py") and self._tree.is_complete(os.path.dirname(path)):
            return True
        return self._is_copied(path) or self._tree.is_generated(path)

    def _is_copied(self, path: str) -> bool:
        if any(is_within(path, copy) for copy in self._copies):
            return True
        if not self._tree.root:
            return False
        return is_within(path, self._tree.root) or os.path.exists(self._tree.place_of(path))

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_watching:
            return
        path = None
        if event == "exec" and isinstance(arguments[0], CodeType):
            path = arguments[0].co_filename
        elif event == "import":
            path = arguments[1]  # Set only for an extension module.
        # A library may load code from a cache of its own, which is no part of the application.
        if path is None or not self._is_application(_importing_frame()):
            return
        path = os.path.abspath(path)
        if not os.path.isfile(path) or self._is_copied(path) or not own_code.is_own_path(path):
            return
        # Later replicas need a generated file if it lies in the application's own folders.
        if not self._tree.is_generated(path) or self._tree.is_complete(os.path.dirname(path)):
            self._files.add(path)

    def _is_application(self, frame: FrameType) -> bool:
        path = os.path.abspath(frame.f_code.co_filename)
        is_builder = frame.f_globals.get("__name__") == "miniserve.app.importing"
        return is_builder or path in self._files or self._is_copied(path)


def _importing_frame() -> FrameType:
    """The frame that asked for the code which is about to run. The audit hook calls this."""
    frame = sys._getframe(2)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_IMPORT_SYSTEM):
        frame = frame.f_back
    return frame
