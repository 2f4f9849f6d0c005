"""Makes `python script.py`, when a replica starts it, run the snapshot's copy of the script.

Python reads that file without `open_code`. But first it offers the path to the path hooks, and if
one accepts it, Python runs the module `__main__` that it finds there.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from miniserve.app.snapshot.importer import is_unchanged
from miniserve.app.snapshot.tree import Tree


def redirect(tree: Tree) -> None:
    """Call this while Python starts, after `importer.install`."""
    script = os.path.abspath(sys.argv[0])
    if not script.endswith(".py") or not tree.has_file(script) or is_unchanged(script, tree):
        return

    def accept_script(entry: str) -> _MainScript:
        if os.path.abspath(entry) != script:
            raise ImportError("not the main script")
        sys.path_hooks.remove(accept_script)
        return _MainScript(entry)

    sys.path_hooks.insert(0, accept_script)


class _MainScript:
    """The finder and the loader of a `__main__` that only runs a script."""

    def __init__(self, path: str) -> None:
        self._path = path

    def find_spec(self, name: str, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "__main__":
            return None
        loader: Any = self
        return ModuleSpec(name, loader, origin=self._path)

    def get_code(self, name: str) -> CodeType:
        return compile("__loader__.run(globals())", "<miniserve>", "exec")

    def run(self, namespace: dict[str, Any]) -> None:
        """Undo what Python does for a folder and not for a script, and then run the script."""
        del sys.path_importer_cache[self._path]
        sys.path[sys.path.index(self._path)] = os.path.dirname(os.path.abspath(self._path))
        loader = SourceFileLoader("__main__", self._path)
        namespace.update(__file__=self._path, __loader__=loader, __package__=None, __spec__=None)
        exec(compile(loader.get_data(self._path), self._path, "exec"), namespace)
