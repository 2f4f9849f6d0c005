"""Reads the first steps of an application from the top of its module, without running it.

With this plan, even the first builder is a fork of a template, so a launch imports the libraries
only once. A wrong prediction costs time and nothing else, because `tracking.py` checks each step.
"""

import ast
import contextlib
import importlib.util
import os
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from miniserve.app.libraries.conditions import VariableChanges
from miniserve.wire.messages import LibraryImport

# The worker's event loop waits while the files are parsed.
_MAX_TOTAL_BYTES = 200_000
# The calls of the standard library that could change what a later import does.
_IMPORTANT_CALL = re.compile(
    r"(environ\.(update|setdefault|pop|clear)|putenv|chdir|seed|import_module|addsitedir)$"
    r"|^(sys\.(path|modules)\.\w+|__import__|exec|setattr)$"
)


class _UnpredictableError(Exception):
    """The next statement could do anything."""


def predict(module: str, folders: list[str], variables: dict[str, str]) -> list[LibraryImport]:
    """`folders` have the application's own code, and `variables` are those it starts with."""
    reader = _Reader(folders, variables)
    # The builder reports any fault of the code, and says more about it.
    with contextlib.suppress(
        _UnpredictableError, ImportError, OSError, RecursionError, SyntaxError, ValueError
    ):
        reader.read_import(module, names=[])
    return reader.steps


class _Reader:
    def __init__(self, folders: list[str], variables: dict[str, str]) -> None:
        self.steps: list[LibraryImport] = []
        self._folders = folders
        self._variables = dict(variables)
        self._changes: VariableChanges = {}
        self._read_modules: set[str] = set()
        self._opaque_names: set[str] = set()
        """The names whose call could do anything, such as those of libraries."""
        self._total_bytes = 0

    def read_import(self, module: str, names: list[str]) -> None:
        parts = module.split(".")
        if any(self._paths_of(parts[0])):
            for length in range(1, len(parts) + 1):
                self._read_own_module(".".join(parts[:length]))
            for name in names:
                self._read_own_module(f"{module}.{name}")
        # Every process has what the worker has, which includes miniserve's own libraries.
        elif parts[0] not in sys.stdlib_module_names and parts[0] not in sys.modules:
            self.steps.append(LibraryImport(module=module, names=names, variables=self._changes))
            self._changes = {}

    def _paths_of(self, module: str) -> Iterator[Path]:
        for folder in self._folders:
            stem = os.path.join(folder, *module.split("."))
            for path in (f"{stem}/__init__.py", f"{stem}.py", stem):
                if os.path.exists(path):
                    yield Path(path)

    def _read_own_module(self, module: str) -> None:
        path = next(self._paths_of(module), None)
        if path is None or path.suffix != ".py" or module in self._read_modules:
            return
        self._read_modules.add(module)
        self._total_bytes += path.stat().st_size
        if self._total_bytes > _MAX_TOTAL_BYTES:
            raise _UnpredictableError
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(path.read_bytes()).body
        for statement in statements:
            self._read_statement(statement, package)

    def _read_statement(self, statement: ast.stmt, package: str) -> None:
        match statement:
            case ast.Import(aliases):
                for alias in aliases:
                    self.read_import(alias.name, names=[])
                    self._note_name(alias.name, alias.asname or alias.name.partition(".")[0])
            case ast.ImportFrom(module, aliases, level):
                absolute = importlib.util.resolve_name("." * level + (module or ""), package)
                self.read_import(absolute, [alias.name for alias in aliases])
                for alias in aliases:
                    self._note_name(absolute, alias.asname or alias.name)
            case ast.If(test, _, []) if ast.unparse(test).endswith(("TYPE_CHECKING", "'__main__'")):
                pass
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                if any(map(self._could_matter, statement.decorator_list)):
                    raise _UnpredictableError
                if self._could_matter(statement):
                    self._opaque_names.add(statement.name)
            case _:
                if not self._read_assignment(statement) and self._could_matter(statement):
                    raise _UnpredictableError

    def _note_name(self, module: str, name: str) -> None:
        if module.partition(".")[0] not in (*sys.stdlib_module_names, "miniserve"):
            self._opaque_names.add(name)

    def _read_assignment(self, statement: ast.stmt) -> bool:
        """Return True if the statement gives an environment variable a fixed value."""
        match statement:
            case ast.Assign(
                [ast.Subscript(target, ast.Constant(str(name)))], ast.Constant(str(text))
            ):
                value = text
            case ast.Expr(
                ast.Call(
                    ast.Attribute(target, "setdefault"),
                    [ast.Constant(str(name)), ast.Constant(str(text))],
                )
            ):
                value = self._variables.get(name, text)
            case _:
                return False
        if ast.unparse(target) != "os.environ":
            return False
        if self._variables.get(name) != value:
            self._variables[name] = value
            self._changes[name] = value
        return True

    def _could_matter(self, code: ast.AST) -> bool:
        """True if running the code could change what a later import does."""
        for node in ast.walk(code):
            match node:
                case ast.Import() | ast.ImportFrom():
                    return True
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    return True
                case ast.Call(function):
                    name = ast.unparse(function)
                    if name.partition(".")[0] in self._opaque_names or _IMPORTANT_CALL.search(name):
                        return True
        return False
