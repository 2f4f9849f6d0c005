"""Finds and imports the application that an import path names, in a builder or a replica.

An import path is `module:attribute`, `module.attribute`, or a module alone. Its target is a bound
application, or a function that builds one from the `args` of the config.
"""

import difflib
import importlib
import inspect
import operator
import os
import sys
from types import ModuleType
from typing import Any

import pydantic

from miniserve.app.annotations import is_pydantic_model, parameter_type, signature
from miniserve.app.deployment import Application, Deployment
from miniserve.config.suggestions import name_hint
from miniserve.exceptions import ConfigError


def find_target(import_path: str) -> tuple[str, Any]:
    """Import the module. Return the path in the form `module:attribute`, and what it names."""
    if ":" in import_path:
        module_name, _, attribute = import_path.rpartition(":")
    elif "." in import_path:
        module_name, _, attribute = import_path.rpartition(".")
    else:
        module_name = import_path
        attribute = ""
    if not module_name or module_name.startswith("."):
        raise ConfigError(f"{import_path!r} is not of the form module:attribute.")
    if module_name == "ray.serve.llm":  # Ray's config files name it, and hold no code to change.
        module_name = "miniserve.llm"

    module = _import_module(module_name)
    if not attribute:
        attribute = _default_attribute(module)
    try:
        target = operator.attrgetter(attribute)(module)
    except AttributeError:
        hint = _attribute_hint(module, attribute)
        raise ConfigError(
            f"module {module.__name__} has no attribute {attribute!r}. {hint}"
        ) from None
    return f"{module_name}:{attribute}", target


def load_application(import_path: str, args: dict[str, Any]) -> Application[Any]:
    """Return the application that the path names, calling the target if it is a function.

    Raises ConfigError if the path or the args are wrong, and whatever the user's code raises.
    """
    import_path, target = find_target(import_path)
    subject = import_path
    if inspect.isfunction(target):
        target = _call_with_args(target, args)
        subject = f"what {import_path} returns"
    elif args and isinstance(target, Application):
        raise ConfigError(f"{import_path} is already bound, so it takes no args.")

    if isinstance(target, Deployment):
        raise ConfigError(f"{subject} is a deployment. Bind it: `app = {target.name}.bind()`.")
    if not isinstance(target, Application):
        raise ConfigError(
            f"{subject} is not an application but a {type(target).__name__}. "
            "An application is what a deployment's .bind() returns."
        )
    return target


def _import_module(name: str) -> ModuleType:
    """Import the user's module. Raises ConfigError if it is missing, or another module hides it."""
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        is_module_or_parent = f"{name}.".startswith(f"{error.name}.")
        if not is_module_or_parent:
            raise  # The module exists, and one of its own imports does not.
        raise ConfigError(
            f"there is no module {name!r} in {sys.path[0]}, or installed. "
            "--app-dir sets the folder."
        ) from None
    # A file such as `json.py` is ignored, because a module of that name is already imported.
    own_file = os.path.join(sys.path[0], f"{name}.py")
    if os.path.exists(own_file) and getattr(module, "__file__", None) != own_file:
        raise ConfigError(f"{own_file} has the name of {module!r}, which hides it. Rename it.")
    return module


def _application_names(module: ModuleType) -> list[str]:
    return [name for name, value in vars(module).items() if isinstance(value, Application)]


def _default_attribute(module: ModuleType) -> str:
    """Choose the target when the path names only a module: its only application, or else `app`."""
    apps = _application_names(module)
    if len(apps) == 1:
        return apps[0]
    if "app" in vars(module):
        return "app"
    hint = f"one of {', '.join(apps)}" if apps else "such as `app = MyDeployment.bind()`"
    raise ConfigError(f"name an application, {hint}, as {module.__name__}:NAME.")


def _attribute_hint(module: ModuleType, attribute: str) -> str:
    """Suggest the module's applications, and its functions with a similar name."""
    functions = [name for name, value in vars(module).items() if inspect.isfunction(value)]
    candidates = _application_names(module) + difflib.get_close_matches(attribute, functions)
    if not candidates:
        return "It binds no application."
    return name_hint(attribute, candidates)


def _call_with_args(function: Any, args: dict[str, Any]) -> Any:
    """Call a function that builds an application, with the args as a dict or a pydantic model."""
    parameters = list(signature(function).parameters)
    if not parameters and not args:
        return function()
    if len(parameters) != 1:
        raise ConfigError(f"{function.__name__} must take one parameter, for the args.")
    model = parameter_type(function, parameters[0])
    if not is_pydantic_model(model):
        return function(args)
    try:
        validated = model.model_validate(args)
    except pydantic.ValidationError as error:
        raise ConfigError(f"args of {function.__name__}: {_summarise(error)}.") from None
    return function(validated)


def _summarise(error: pydantic.ValidationError) -> str:
    """Put pydantic's errors on one line, as `field: message; other.field: message`."""
    faults = []
    for detail in error.errors():
        location = ".".join(map(str, detail["loc"]))
        faults.append(f"{location}: {detail['msg']}")
    return "; ".join(faults)
