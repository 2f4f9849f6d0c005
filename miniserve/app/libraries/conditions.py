"""What an import can see of the code that ran before it, apart from `os.environ`.

A program may configure one library before it imports the next, or patch the standard library. A
template has not done that, so its import of the next library could have another result.
"""

import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

from miniserve.app.snapshot import own_code

# A larger container is taken for data or a cache, and not for settings.
_MAX_SETTINGS = 1000
_CACHED_FILES = 1000
# miniserve sets these in each process, to point at its version's code.
_PER_VERSION_VARIABLES = ("PWD", "PYTHONPATH", "MINISERVE_IMPORTS", "MINISERVE_IMPORTS_PREFIX")
TOKENIZERS_VARIABLE = "TOKENIZERS_PARALLELISM"
TOKENIZERS_PAUSED = "off"
"""The value that a model's template sets. Users write "false" for the same."""

Variables = dict[str, str]
VariableChanges = dict[str, str | None]
"""None stands for a variable that was removed."""


def read_variables() -> Variables:
    variables = dict(os.environ)
    for name in _PER_VERSION_VARIABLES:
        variables.pop(name, None)
    if variables.get(TOKENIZERS_VARIABLE) == TOKENIZERS_PAUSED:
        del variables[TOKENIZERS_VARIABLE]
    return variables


def changes_between(old: Variables, new: Variables) -> VariableChanges:
    return {name: new.get(name) for name in sorted(old | new) if old.get(name) != new.get(name)}


def apply_changes(changes: Mapping[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def find_shadowing(
    names: Iterable[str], folders: list[str], copy_of: Callable[[str], str]
) -> str | None:
    """A top-level name that `folders` provide, and that a process without them resolves otherwise.

    `copy_of` maps a folder to the snapshot's copy of it.
    """
    stems: set[str] = set()
    for folder in filter(os.path.isdir, [*folders, *map(copy_of, folders)]):
        stems.update(name.partition(".")[0] for name in os.listdir(folder))
    for name in sorted(stems.intersection(names)):
        spec = PathFinder.find_spec(name, folders)
        if spec is not None and (spec.origin is not None or name not in sys.modules):
            return name
    return None


@functools.lru_cache(_CACHED_FILES)  # It is asked at every import statement of a starting process.
def is_library_file(path: str | None) -> bool:
    if path is None or own_code.is_own_path(path) or path.startswith(own_code.MINISERVE_FOLDER):
        return False
    return not own_code.is_standard_library_folder(os.path.dirname(path))


class ModuleWatch:
    """Remembers the state of the modules that the application's code has imported.

    For a library, that is the globals of all its modules, and the content of the public settings in
    those that the code has named. For the standard library, it is the globals of the named modules.
    """

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._libraries: set[str] = set()
        self._namespaces: dict[str, tuple[Any, Any]] = {}
        """By a name for people: a live dictionary, list or set, and a copy of it."""
        self._modules: dict[str, object] = {}
        self._cwd = os.getcwd()
        self._has_called_putenv = False
        self._putenv = os.putenv

    def start(self) -> None:
        """`sys.modules` is not copied yet, since that would cost a small application 3 MB."""
        os.putenv = self._note_putenv

    def stop(self) -> None:
        if os.putenv == self._note_putenv:
            os.putenv = self._putenv
        self._namespaces.clear()
        self._modules.clear()

    def _note_putenv(self, name: Any, value: Any) -> None:
        if sys._getframe(1).f_globals is not vars(os):  # Otherwise `os.environ` shows the change.
            self._has_called_putenv = True
        self._putenv(name, value)

    def add(self, name: str, *, is_library: bool) -> None:
        """The code has imported this module, and can now change it."""
        if name in self._named:
            return
        self._named.add(name)
        if is_library:
            self._libraries.add(name.partition(".")[0])
        self._remember_module(name)

    def renew(self) -> None:
        """Take the present state as the one to compare with."""
        self._modules = dict(sys.modules)
        self._has_called_putenv = False
        self._namespaces.clear()
        for name in self._modules:
            if name in self._named or name.partition(".")[0] in self._libraries:
                self._remember_module(name)

    def _remember_module(self, name: str) -> None:
        namespace = namespace_of(sys.modules.get(name))
        self._namespaces[name] = namespace, dict(namespace)
        if name in self._named and name.partition(".")[0] in self._libraries:
            for attribute, value in namespace.items():
                settings = _settings_in(value, name)
                if settings is not None and not attribute.startswith("_"):
                    self._namespaces[f"{name}.{attribute}"] = settings, _copy(settings)

    def describe_change(self) -> str | None:
        """What the code has done since `renew`, as the rest of a sentence, or None for nothing."""
        if self._has_called_putenv:
            return "calls os.putenv"
        if os.getcwd() != self._cwd:
            return "changes the working folder"
        for name, module in list(sys.modules.items()):
            if module is not self._modules.get(name, _ABSENT) and self._is_stand_in(name, module):
                return f"replaces sys.modules[{name!r}]"
        for name, (live, copy) in self._namespaces.items():
            if _has_changed(live, copy):
                return f"changes {name}"
        return None

    def _is_stand_in(self, name: str, module: object) -> bool:
        if name in self._modules:
            return True
        is_public = "." not in name and not name.startswith(("_", "cython_runtime"))
        return is_public and namespace_of(module).get("__spec__") is None


_ABSENT = object()


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals. Unlike `vars`, this does not make a lazy module load."""
    if not issubclass(type(module), ModuleType):
        return {}
    namespace: dict[str, Any] = ModuleType.__getattribute__(module, "__dict__")
    return namespace


def _settings_in(value: object, module_name: str) -> Any:
    """The container that holds the state of a module's global, or None if it has none to watch."""
    kind = type(value)
    settings: Any = value
    if issubclass(kind, ModuleType | FunctionType):
        return None
    if not issubclass(kind, dict | list | set):
        package = str(kind.__module__).partition(".")[0]
        if not issubclass(kind, type) and package not in (module_name.partition(".")[0], "types"):
            return None
        try:
            settings = object.__getattribute__(value, "__dict__")
        except AttributeError:
            return None
    if len(_copy(settings)) > _MAX_SETTINGS:
        return None
    return settings


def _copy(container: Any) -> dict[Any, Any]:
    """The content, read without any method of a subclass, which might have effects."""
    if isinstance(container, dict):
        return dict(dict.items(container))
    if isinstance(container, list):
        return dict(enumerate(list.__iter__(container)))
    if isinstance(container, set):
        return dict.fromkeys(set.__iter__(container))
    return dict(container)


def _has_changed(live: Any, copy: dict[Any, Any]) -> bool:
    current = live if type(live) is dict else _copy(live)
    if len(current) == len(copy) and all(map(operator.is_, current.values(), copy.values())):
        return False
    if not copy.keys() <= current.keys():
        return True
    for key, value in current.items():
        if key in copy:
            if value is not copy[key]:
                return True
        # A lazy module gains its classes, functions and submodules as they are first used.
        elif not (callable(value) or issubclass(type(value), ModuleType) or _is_dunder(key)):
            return True
    return False


def _is_dunder(key: object) -> bool:
    return isinstance(key, str) and key.startswith("__")
