"""Import an application in a builder or a replica, from the archive of its version."""

import difflib
import importlib
import importlib.util
import inspect
import operator
import os
import sys
from types import ModuleType
from typing import Any

import pydantic

from miniserve.app.annotations import is_pydantic_model, parameter_type
from miniserve.app.deployment import Application, Deployment
from miniserve.app.snapshot_importer import _Snapshot
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import ConfigError
from miniserve.spec import Source


def set_up_paths(source: Source, archive: str | None) -> None:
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


def find_target(import_path: str) -> tuple[str, Any]:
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


def load_application(import_path: str, args: dict[str, Any]) -> Application[Any]:
    """Raises ConfigError if the path is wrong, and whatever the user's code raises."""
    import_path, target = find_target(import_path)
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
    model = parameter_type(builder, parameters[0])
    if not is_pydantic_model(model):
        return builder(args)
    try:
        parsed = model.model_validate(args)
    except pydantic.ValidationError as invalid:
        faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in invalid.errors())
        raise ConfigError(f"args of {builder.__name__}: {'; '.join(faults)}.") from None
    return builder(parsed)
