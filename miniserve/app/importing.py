"""Import an application in a builder or a replica, from the archive of its version."""

import difflib
import importlib
import importlib.machinery as machinery
import importlib.util
import inspect
import linecache
import operator
import os
import sys
import typing
import zipfile
from types import CodeType, ModuleType
from typing import Any

import pydantic

from miniserve.app.deployment import Application, Deployment
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import ConfigError
from miniserve.spec import Source


def enter(source: Source, archive: str | None) -> None:
    """Give this process the app's working folder and import path."""
    if source.is_working_dir and archive:
        folder = cwd = archive
    else:
        folder, cwd = source.folder, source.cwd
        if archive:
            sys.path_hooks.insert(0, _Snapshot(folder, archive).finder)
            sys.path_importer_cache.clear()
    if os.path.isdir(cwd):
        os.chdir(cwd)
    sys.path[:] = dict.fromkeys([*filter(None, [folder]), *source.sys_path, *sys.path])


def find(import_path: str) -> tuple[str, Any]:
    """The path in full, as `module:attribute`, and what it names."""
    module_name, _, name = import_path.rpartition(":" if ":" in import_path else ".")
    if not module_name and ":" not in import_path:
        module_name, name = import_path, ""
    module = _import(module_name, import_path)
    members = vars(module).items()
    apps = [key for key, value in members if isinstance(value, Application)]
    if not name:
        if "app" not in vars(module) and len(apps) != 1:
            hint = f"one of {', '.join(apps)}" if apps else "such as `app = MyDeployment.bind()`"
            raise ConfigError(f"name an application, {hint}, as {module.__name__}:NAME.")
        name = apps[0] if len(apps) == 1 else "app"
    try:
        return f"{module_name}:{name}", operator.attrgetter(name)(module)
    except AttributeError:
        functions = [key for key, value in members if inspect.isfunction(value)]
        known = apps + difflib.get_close_matches(name, functions)
        hint = name_hint(name, known) if known else "It binds no application."
        raise ConfigError(f"module {module.__name__} has no attribute {name!r}. {hint}") from None


def load(import_path: str, args: dict[str, Any]) -> Application[Any]:
    """Raises ConfigError if the path is wrong, and whatever the user's code raises."""
    import_path, target = find(import_path)
    if inspect.isfunction(target):
        target, subject = _build(target, args), f"what {import_path} returns"
    elif args and isinstance(target, Application):
        raise ConfigError(f"{import_path} is already bound, so it takes no args.")
    else:
        subject = import_path
    if isinstance(target, Deployment):
        raise ConfigError(f"{subject} is a deployment. Bind it: `app = {target.name}.bind()`.")
    if not isinstance(target, Application):
        raise ConfigError(
            f"{subject} is not an application but a {type(target).__name__}. "
            "An application is what a deployment's .bind() returns."
        )
    return target


def _import(name: str, import_path: str) -> ModuleType:
    if not name or name.startswith("."):
        raise ConfigError(f"{import_path!r} is not of the form module:attribute.")
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports is not.
        raise ConfigError(
            f"there is no module {name!r} in {sys.path[0]}, or installed. "
            "--app-dir sets the folder."
        ) from None
    own_file = os.path.join(sys.path[0], f"{name}.py")
    if os.path.exists(own_file) and getattr(module, "__file__", None) != own_file:
        raise ConfigError(f"{own_file} has the name of {module!r}, which hides it. Rename it.")
    return module


def _build(builder: Any, args: dict[str, Any]) -> Any:
    parameters = list(inspect.signature(builder).parameters)
    if not parameters and not args:
        return builder()
    if len(parameters) != 1:
        raise ConfigError(f"{builder.__name__} must take one parameter, for the args.")
    model = annotation(builder, parameters[0])
    if not is_model(model):
        return builder(args)
    try:
        parsed = model.model_validate(args)
    except pydantic.ValidationError as invalid:
        faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in invalid.errors())
        raise ConfigError(f"args of {builder.__name__}: {'; '.join(faults)}.") from None
    return builder(parsed)


def annotation(function: Any, parameter: str) -> Any:
    """A parameter's type, evaluated if it is a string; None if that cannot be done."""
    written = inspect.signature(function).parameters[parameter].annotation
    holder = type("Holder", (), {"__annotations__": {parameter: written}})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, namespace, {})[parameter]
    except Exception:
        return None


def is_model(kind: Any) -> bool:
    is_class = inspect.isclass(kind) and typing.get_origin(kind) is None
    return is_class and issubclass(kind, pydantic.BaseModel)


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
