"""Loading the pickles that `serve.run` stored, including those of earlier releases.

A pickle refers to a function or class by its module and name. When one of miniserve's own moves or
is renamed, add it to `MOVED`, or stored applications that use it cannot start after an upgrade.
"""

import importlib
import io
import pickle
import pkgutil
from types import ModuleType
from typing import Any

MOVED: dict[str, str] = {}
"""From the `module:name` that a release wrote to the `module:name` that it has today."""


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("cloudpickle.cloudpickle", "subimport"):
            return _import_module
        moved_to = MOVED.get(f"{module}:{name}")
        if moved_to is not None:
            return pkgutil.resolve_name(moved_to)
        return super().find_class(module, name)


def _import_module(name: str) -> ModuleType | None:
    """Import a module that a pickle lists. None if it was a private module of an earlier release.

    cloudpickle guesses which submodules a function needs from the names in its code. A method that
    uses both `serve` and `self.client` therefore lists `miniserve.client`, and never uses it.
    """
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        if name.startswith("miniserve."):
            return None
        raise
