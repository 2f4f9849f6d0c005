"""Lets a replica and its children find the definitions of the script that called `serve.run`.

`pickle` refers to a script's class as `__main__.Name`, in a process pool or in a saved model. But a
replica's `__main__` is not the script, and running the script again would repeat its side effects.
So `script_pickling.py` pickles the definitions, and they are loaded when one is first asked for.

Their blob is a line of JSON that lists them, followed by one pickle for each. These continue the
deployment's pickle and share its memo, so a class that is in both is loaded as one class.
"""

import functools
import io
import json
import sys
import threading
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from miniserve.app import stored_pickles


class DefinitionName(NamedTuple):
    """The module is `__main__`, or one that called `serve.run` while it was being imported."""

    module: str
    name: str


class Script:
    """The pickled deployment and the definitions that follow it, each loaded once."""

    def __init__(self, deployment_path: str, definitions_path: str) -> None:
        self._deployment_file = Path(deployment_path)
        self._definitions_file = Path(definitions_path)
        self._has_loaded_deployment = False
        with self._definitions_file.open("rb") as file:
            self._names = [DefinitionName(*pair) for pair in json.loads(file.readline())]
        self._definitions: dict[DefinitionName, Any] = {}
        self._error: Exception | None = None
        self._lock = threading.RLock()
        self._stream = _Stream()
        self._unpickler = _Unpickler(self._stream)

    def load_deployment(self) -> Any:
        """Load what `serve.run` pickled for the deployment. Call this at most once."""
        self._stream.replace(self._deployment_file.read_bytes())
        deployment = self._unpickler.load()
        _, _, pickles = self._definitions_file.read_bytes().partition(b"\n")
        self._stream.replace(pickles)
        self._has_loaded_deployment = True
        return deployment

    def expose(self) -> None:
        """Make the definitions attributes of their modules, without importing those."""
        for module_name in {name.module for name in self._names}:
            module = sys.modules.setdefault(module_name, ModuleType(module_name))
            vars(module)["__getattr__"] = functools.partial(self._find, module_name)

    def _find(self, module_name: str, attribute: str) -> Any:
        wanted = DefinitionName(module_name, attribute)
        if wanted not in self._names:
            raise AttributeError(f"module {module_name!r} has no attribute {attribute!r}")
        with self._lock:
            while wanted not in self._definitions and self._error is None:
                try:
                    self._load_next()
                except Exception as error:  # The pickles that follow may depend on this one.
                    self._error = error
        if wanted not in self._definitions:
            message = f"{attribute} of the script cannot be loaded here: {self._error!r}"
            raise AttributeError(message) from self._error
        return self._definitions[wanted]

    def _load_next(self) -> None:
        if not self._has_loaded_deployment:
            self.load_deployment()
        name = self._names[len(self._definitions)]
        self._definitions[name] = self._unpickler.load()


class _Stream(io.BytesIO):
    """The unpickler's file."""

    def replace(self, data: bytes) -> None:
        io.BytesIO.__init__(self, data)


class _Unpickler(stored_pickles.Unpickler):
    """Keeps the globals that the running code may have assigned since the first load."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name == "_function_setstate":
            return functools.partial(_set_state_keeping_globals, found)
        return found


def _set_state_keeping_globals(set_state: Any, function: Any, state: Any) -> None:
    _, special_attributes = state
    pickled_globals = special_attributes["__globals__"]
    for name in pickled_globals.keys() & function.__globals__.keys():
        del pickled_globals[name]
    set_state(function, state)
