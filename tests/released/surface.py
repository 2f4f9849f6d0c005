"""Describes the names that programs and other releases rely on, as flat tables of facts.

golden/ holds these tables as the released code gave them. A fact may be added to a table, but none
may change or disappear.
"""

import enum
import importlib
import inspect
import json
import os
import re
import subprocess
import sys
import typing

from pydantic import BaseModel

from tests.released.private import PROCESS_MODULES, Message

PUBLIC_MODULES = (
    "miniserve",
    "miniserve.config",
    "miniserve.exceptions",
    "miniserve.handle",
    "miniserve.metrics",
    "miniserve.mypy",
    "miniserve.policy.nodes",
    "miniserve.testing",
)
# One process prints the help of every command, which is much quicker than a process for each.
PRINT_HELP = """
import contextlib, runpy, sys
for command in sys.argv[1:]:
    sys.argv = ["miniserve", *command.split(), "--help"]
    with contextlib.suppress(SystemExit):
        runpy.run_module("miniserve", run_name="__main__")
    print(end="\\0")
"""
# In the status, the keys of these objects are names that a user chose.
KEYED_BY_NAME = {"applications", "deployments", "nodes", "proxies"}


def messages():
    """Each control message's wire name, and the default of each field at any depth."""
    for name in PROCESS_MODULES:
        importlib.import_module(name)
    facts = {}
    for name, kind in Message.kinds.items():
        facts |= _fields(name, kind)
    return facts


def _fields(path, model):
    required = sorted(name for name, field in model.model_fields.items() if field.is_required())
    facts = {path: f"requires {required}"}
    for name, field in model.model_fields.items():
        facts[f"{path}.{name}"] = "required"
        if not field.is_required():
            facts[f"{path}.{name}"] = _default(field.get_default(call_default_factory=True))
        for inner in _records_in(field.annotation):
            facts |= _fields(f"{path}.{name}.*", inner)
    return facts


def _records_in(annotation):
    """The models in a type. Messages are left out, since each has its own entry."""
    for argument in typing.get_args(annotation):
        yield from _records_in(argument)
    is_model = inspect.isclass(annotation) and issubclass(annotation, BaseModel)
    if is_model and not issubclass(annotation, Message):
        yield annotation


def _default(value):
    if value is inspect.Parameter.empty:
        return "required"
    if isinstance(value, str | int | float | list | tuple | dict | None):
        return json.dumps(value)
    return "an object"


def public_names():
    """Each public name, each public member of a class, and their parameters."""
    facts = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        for name in module.__all__:
            path = f"{module.__name__}.{name}"
            value = getattr(module, name)
            facts |= _signature(path, value)
            if inspect.isclass(value):
                facts |= _members(path, value)
    return facts


def _members(path, cls):
    if issubclass(cls, enum.Enum):
        return {f"{path}.{member.name}": member.value for member in cls}
    if issubclass(cls, BaseModel):
        return {}  # Its fields are the parameters of its signature.
    facts = {}
    for base in cls.__mro__:
        if issubclass(cls, Exception):
            facts[f"{path} is a {base.__name__}"] = "exists"
        if base.__module__.startswith("miniserve"):
            for name in vars(base):
                if not name.startswith("_"):
                    facts |= _signature(f"{path}.{name}", getattr(cls, name))
    return facts


def _signature(path, value):
    facts = {path: "exists"}
    if isinstance(value, enum.EnumType) or not callable(value):
        return facts
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # An exception that inherits a built-in constructor.
        return facts
    required = []
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts[f"{path}({parameter.kind.description})"] = "exists"
            continue
        name = parameter.name
        if parameter.kind is parameter.POSITIONAL_ONLY:
            name = str(position)
        fact = _default(parameter.default)
        if parameter.default is parameter.empty:
            required.append(name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            fact += f", at position {position}"
        facts[f"{path}({name})"] = fact
    facts[f"{path}()"] = f"requires {sorted(required)}"
    return facts


def commands():
    """Each command and flag that `--help` shows."""
    (overview,) = _help_pages([""])
    names = re.findall(r"^│ ([a-z]+) ", overview, re.MULTILINE)
    facts = {}
    for name, page in zip(names, _help_pages(names), strict=True):
        facts[name] = "exists"
        for row in re.findall(r"^│[ *]{1,4}((?:--?[\w-]+[ ,]+)+)", page, re.MULTILINE):
            for spelling in re.findall(r"[\w-]+", row):
                facts[f"{name} {spelling}"] = "exists"
    return facts


def _help_pages(commands):
    env = {"COLUMNS": "200", "TERM": "dumb", "PYTHONUTF8": "1"}
    command = [sys.executable, "-P", "-c", PRINT_HELP, *commands]
    output = subprocess.check_output(command, env=os.environ | env, encoding="utf-8", timeout=90)
    return output.split("\0")[:-1]


def status_keys(value, path="status"):
    """The path of each key in the status JSON."""
    facts = {}
    if isinstance(value, list):
        for item in value:
            facts |= status_keys(item, f"{path}[]")
    elif isinstance(value, dict):
        is_keyed_by_name = path.rpartition(".")[2] in KEYED_BY_NAME
        for key, item in value.items():
            inner = f"{path}.*" if is_keyed_by_name else f"{path}.{key}"
            facts[inner] = "exists"
            facts |= status_keys(item, inner)
    return facts


def routes(openapi):
    """Each admin route, whether it needs the token, and its parameters."""
    facts = {}
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            facts[route] = "needs the token" if operation["security"] else "open"
            for parameter in operation["parameters"]:
                facts[f"{route} {parameter['name']}"] = f"in the {parameter['in']}"
            if "requestBody" in operation:
                schema = operation["requestBody"]["content"]["application/json"]["schema"]
                for name in schema["properties"]:
                    facts[f"{route} {name}"] = "in the body"
    return facts
