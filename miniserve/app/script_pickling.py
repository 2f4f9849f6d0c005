"""Pickles a deployment for `serve.run`, with the definitions of the script that calls it.

A *script* is a module that a replica must not import, because that would call `serve.run` again. It
is `__main__`, or a module that is being imported at the time of the call. Its code travels by
value. `script_loading.py` is the replica's side, and describes the blob of definitions.
"""

import contextlib
import dis
import io
import json
import sys
from collections.abc import Iterator
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from miniserve.app import pickling
from miniserve.app.deployment import Deployment
from miniserve.app.script_loading import DefinitionName

# A definition brings the globals that it uses. The deployment may never need it, so one that would
# bring a model or a data set is left out.
_MAX_DEFINITION_BYTES = 2**20

_imported_scripts: set[str] = set()
"""The names of the modules that have called `serve.run` while they were being imported."""


class PickledDeployment(NamedTuple):
    """What a deployment's replicas load, and what the snapshot must hold for that."""

    data: bytes
    has_code: bool
    """True if a class or a function had to be copied into `data`."""
    modules: set[str]
    """The modules that `data` refers to, or that its code imports."""
    definitions: bytes | None
    """The script's other definitions, if it has any."""


def pickle_deployment(value: Any) -> PickledDeployment:
    """Pickle a deployment's class and arguments. Raises whatever pickling them raises."""
    _note_imported_scripts()
    file = io.BytesIO()
    pickler = _NotingPickler(file)
    with _pickling_scripts_by_value():
        pickler.dump(value)
        pickled = PickledDeployment(file.getvalue(), pickler.has_code, set(pickler.modules), None)
        file.seek(0)
        file.truncate()
        names = _dump_definitions(pickler, ["__main__", *_imported_scripts & pickled.modules])
    if not names:
        return pickled
    return pickled._replace(definitions=json.dumps(names).encode() + b"\n" + file.getvalue())


def _modules_being_imported() -> list[ModuleType]:
    """The modules whose top level is running in this thread, apart from `__main__`."""
    modules = []
    frame = sys._getframe()
    while frame.f_back is not None:
        frame = frame.f_back
        module = sys.modules.get(frame.f_globals.get("__name__", ""))
        is_top_level = frame.f_code.co_name == "<module>"
        if is_top_level and module is not None and module is not sys.modules["__main__"]:
            modules.append(module)
    return modules


def _note_imported_scripts() -> None:
    modules = _modules_being_imported()
    # A replica has to import a package to reach anything in it. `serve.run` does nothing there.
    if not any(hasattr(module, "__path__") for module in modules):
        _imported_scripts.update(module.__name__ for module in modules)


@contextlib.contextmanager
def _pickling_scripts_by_value() -> Iterator[None]:
    names = (_imported_scripts & sys.modules.keys()) - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack:
        for name in names:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


class _NotingPickler(pickling.Pickler):
    """Notes the modules that a pickle needs."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, pickling.PROTOCOL)
        self.scripts = frozenset({"__main__", *_imported_scripts})
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, CodeType):
            instructions = dis.get_instructions(value)
            self.modules.update(one.argval for one in instructions if one.opname == "IMPORT_NAME")
        elif callable(value) and isinstance(getattr(value, "__module__", None), str):
            self.modules.add(value.__module__)
        return super().reducer_override(value)


def _dump_definitions(pickler: _NotingPickler, module_names: list[str]) -> list[DefinitionName]:
    """Dump each definition that can be pickled. Returns their names, in order."""
    definitions: dict[DefinitionName, Any] = {}
    for module_name in module_names:
        definitions.update(_definitions_in(module_name))
    # A definition that fails to load hides the later ones. So those that the deployment has loaded
    # go first, and then classes, which saved pickles name.
    already_pickled = pickler.memo.copy()

    def priority(name: DefinitionName) -> tuple[bool, bool]:
        value = definitions[name]
        return id(value) not in already_pickled, not isinstance(value, type)

    names = []
    for name in sorted(definitions, key=priority):
        if _can_dump(definitions[name], pickler):
            pickler.dump(definitions[name])
            names.append(name)
    return names


def _definitions_in(module_name: str) -> Iterator[tuple[DefinitionName, Any]]:
    """Yield a script's classes and functions, and all else that can be imported from a module."""
    for name, member in list(vars(sys.modules[module_name]).items()):
        value = member
        if isinstance(member, Deployment):
            value = member.func_or_class  # It is the class that a pickle of an instance names.
        is_callable = isinstance(value, type) or hasattr(type(value), "__get__")
        is_definition = is_callable and getattr(value, "__module__", None) == module_name
        is_importable = module_name != "__main__" and not name.startswith("__")
        if is_definition or is_importable:
            yield DefinitionName(module_name, name), value


def _can_dump(value: Any, pickler: _NotingPickler) -> bool:
    """Try on a copy of the pickler, since a failed dump would leave its memo wrong."""
    trial = _NotingPickler(_LimitedSink())
    trial.memo = pickler.memo
    try:
        trial.dump(value)
    except Exception:
        return False
    return True


class _LimitedSink:
    """A file that discards what it is given, and raises once that is too much."""

    def __init__(self) -> None:
        self._size = 0

    def write(self, data: Any) -> None:
        self._size += memoryview(data).nbytes
        if self._size > _MAX_DEFINITION_BYTES:
            raise OverflowError("the definition is too large")
