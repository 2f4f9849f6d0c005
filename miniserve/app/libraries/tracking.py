"""Follows the imports of a starting builder or replica, to record its plan and to check it.

In a fork of a template, the libraries of the template's steps are loaded already. Each import of
the application is compared with the next of those steps. At the first difference the process has
*diverged*: it reports that and exits, and its worker starts another without the steps from there.

After the last of those steps, or from the start in a fresh process, further steps are recorded.
The record ends at the first one that a template could not repeat.
"""

import builtins
import importlib
import importlib.util
import os
import random
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn

from miniserve.app.libraries import conditions
from miniserve.app.libraries.conditions import ModuleWatch, Variables
from miniserve.app.snapshot import own_code
from miniserve.app.snapshot.tree import Tree, is_within
from miniserve.wire.messages import ImportsDiverged, ImportsSeen, LibraryImport

# Checking the conditions takes some milliseconds, so only this many imports are looked at.
_MAX_CHECKS = 100
# A library may import its own parts as it is used. A quicker import is not worth a step.
_MIN_LAZY_STEP_S = 0.03
# If the record ends before a quicker import than this, the status does not say why.
_MIN_REPORTED_S = 0.2
# These modules of miniserve import on the application's behalf.
_LOADERS = (
    "miniserve.app.importing",
    "miniserve.app.stored_pickles",
    "miniserve.app.script_loading",
)


@dataclass
class Preloaded:
    """A step that a template has taken."""

    step: LibraryImport
    variables_before: Variables
    variables_after: Variables
    top_names: set[str] = field(default_factory=set)
    """The top-level modules that it looked for, whether or not they exist."""
    uses_random: bool = False


preloaded: list[Preloaded] = []
"""A template appends its steps, and its forks inherit them."""


class ImportTracker:
    """Replaces `__import__` between `start` and `finish`, but not while a library is imported."""

    def __init__(
        self, *, should_record: bool, on_diverged: Callable[[ImportsDiverged], NoReturn]
    ) -> None:
        self._is_recording = should_record
        self.seen = ImportsSeen() if should_record else None
        """The plan so far, if one is to be recorded."""
        self._on_diverged = on_diverged
        self._position = 0
        """The index in `preloaded` of the next step."""
        self._is_in_constructor = False
        self._checks = 0
        self._is_library: dict[str, bool] = {}
        self._watch = ModuleWatch()
        self._variables: Variables = {}
        """As the last step left them."""
        self._random_state = random.getstate()
        self._checked_path: set[str] = set()
        self._bootstrap: Any = sys.modules["_frozen_importlib"]
        self._original_import = builtins.__import__
        self._original_import_module = self._bootstrap._gcd_import
        # Always the same objects, or the watch would take them for the application's changes.
        self._hooks = self._import, self._import_module
        self._is_active = False
        self._tree: Tree

    def start(self, tree: Tree, working_dir: str | None) -> None:
        """Call this once `sys.path` is set, and before any of the application's code runs."""
        if not (preloaded or self._is_recording):
            return
        self._tree = tree
        self._working_dir = working_dir
        self._variables = conditions.read_variables()
        self._checked_path = set(sys.path)
        if preloaded:
            self._check_shadowing([entry for entry in sys.path if self._is_own(entry)])
            self._watch.renew()
        self._is_active = True
        self._watch.start()
        self._hook()

    def begin_constructor(self) -> None:
        """The application has been imported."""
        self._pass_remaining_steps(include_constructor=False)
        self._is_in_constructor = True

    def finish(self) -> ImportsSeen | None:
        """The constructor has ended. Returns the plan, if one was to be recorded."""
        self._pass_remaining_steps(include_constructor=True)
        self.stop()
        return self.seen

    def stop(self) -> None:
        self._is_active = False
        self._unhook()
        self._watch.stop()

    # The hooks.

    def _hook(self) -> None:
        builtins.__import__, self._bootstrap._gcd_import = self._hooks

    def _unhook(self) -> None:
        if builtins.__import__ == self._import:  # A library may have installed a hook of its own.
            builtins.__import__ = self._original_import
        self._bootstrap._gcd_import = self._original_import_module

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        def run() -> Any:
            return self._original_import(name, globals, locals, fromlist, level)

        module = name
        if level:
            module = _resolve(name, (globals or {}).get("__package__"), level)
        return self._track(module, fromlist or (), run, sys._getframe(1))

    def _import_module(self, name: str, package: str | None = None, level: int = 0) -> Any:
        def run() -> Any:
            return self._original_import_module(name, package, level)

        caller = sys._getframe(1)
        module = _resolve(name, package, level) if level else name
        return self._track(module, (), run, caller.f_back or caller)

    def _track(
        self, module: str, names: Sequence[str], run: Callable[[], Any], caller: FrameType
    ) -> Any:
        caller_name = str(caller.f_globals.get("__name__"))
        is_framework = caller_name.startswith("miniserve.") and caller_name not in _LOADERS
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not self._is_active or not module or is_framework or not is_main_thread:
            return run()

        is_library = self._names_library(module)
        # Telling libraries from own code costs memory, which an application without any saves.
        has_library = any(self._is_library.values())
        is_lazy = has_library and conditions.is_library_file(caller.f_globals.get("__file__"))
        if is_library and self._position < len(preloaded):
            result = self._repeat_step(module, run, is_lazy=is_lazy)
        elif is_library and self._is_recording and not _is_loaded(module, names):
            result = self._record_step(module, names, run, is_lazy=is_lazy)
        else:
            result = run()

        if not self._is_recording and self._position == len(preloaded):
            self.stop()
        elif not is_lazy and (is_library or module.partition(".")[0] in sys.stdlib_module_names):
            for name in (module, *(f"{module}.{name}" for name in names)):
                if name in sys.modules:
                    self._watch.add(name, is_library=is_library)
        return result

    def _run_untracked(self, run: Callable[[], Any]) -> Any:
        self._unhook()
        try:
            return run()
        finally:
            if builtins.__import__ is self._original_import:
                self._hook()
            else:
                self._end_record("a library replaces __import__")

    def _names_library(self, module: str) -> bool:
        top_name, _, _ = module.partition(".")
        if top_name not in self._is_library:
            if top_name == "miniserve" or top_name in sys.stdlib_module_names:
                return False
            location = _location_of(top_name)
            is_own = location is None or self._is_own(location)
            self._is_library[top_name] = not is_own and conditions.is_library_file(location)
        return self._is_library[top_name]

    def _is_own(self, path: str) -> bool:
        """True also for a library that lies in the application's folder, and so in its snapshot."""
        folders = [*self._tree.complete_folders, self._working_dir]
        is_copied = any(is_within(path, folder) for folder in folders if folder)
        if is_copied and (self._working_dir or os.path.exists(self._tree.place_of(path))):
            return True
        return own_code.is_own_path(path)

    # Steps that the template has taken.

    def _repeat_step(self, module: str, run: Callable[[], Any], *, is_lazy: bool) -> Any:
        """Handle the import of a library while the template is still ahead of the application."""
        upcoming = preloaded[self._position :]
        for skipped, entry in enumerate(upcoming):
            if entry.step.module == module:
                self._check_conditions(module)
                for _ in range(skipped + 1):
                    self._pass_step()
                result = self._run_untracked(run)
                if self._is_recording or self._position < len(preloaded):
                    self._watch.add(module, is_library=True)
                    self._watch.renew()
                return result
            # A library that finds one of its parts loaded may not ask for it again.
            if not entry.step.is_lazy:
                break

        top_name, _, _ = module.partition(".")
        comes_early = any(top_name in entry.top_names for entry in upcoming)
        if top_name not in sys.modules or (comes_early and not is_lazy):
            self._diverge(f"imports {module} before {upcoming[0].step.module}")
        return self._run_untracked(run)

    def _check_conditions(self, module: str) -> None:
        change = self._watch.describe_change()
        if preloaded[self._position].uses_random and random.getstate() != self._random_state:
            change = "uses the random module"
        if change:
            self._diverge(f"{change} before it imports {module}")
        self._check_shadowing([entry for entry in sys.path if entry not in self._checked_path])
        self._checked_path.update(sys.path)

    def _check_shadowing(self, entries: list[str]) -> None:
        folders = [os.path.abspath(entry) for entry in entries]
        for position in range(self._position, len(preloaded)):
            names = preloaded[position].top_names
            name = conditions.find_shadowing(names, folders, self._tree.place_of)
            if name is not None:
                self._diverge(f"has a module {name} of its own", position)

    def _pass_step(self) -> None:
        """Check the variables of the next step, and set those that its libraries have set."""
        entry = preloaded[self._position]
        differences = conditions.changes_between(
            entry.variables_before, conditions.read_variables()
        )
        if differences:
            names = ", ".join(differences)
            self._diverge(f"has another value for {names} when it imports {entry.step.module}")
        conditions.apply_changes(
            conditions.changes_between(entry.variables_before, entry.variables_after)
        )
        self._variables = entry.variables_after
        self._position += 1
        if self.seen is not None:
            update = {"is_in_constructor": self._is_in_constructor}
            self.seen.imports.append(entry.step.model_copy(update=update))

    def _pass_remaining_steps(self, *, include_constructor: bool) -> None:
        """A library that the application never imports must not be in its process."""
        while self._is_active and self._position < len(preloaded):
            step = preloaded[self._position].step
            if step.is_in_constructor and not include_constructor:
                return
            if not step.is_lazy:
                self._diverge(f"does not import {step.module}")
            self._pass_step()

    def _diverge(self, what: str, position: int | None = None) -> NoReturn:
        self.stop()
        reason = f"the application {what}"
        self._on_diverged(ImportsDiverged(position=position or self._position, reason=reason))

    # Further steps.

    def _record_step(
        self, module: str, names: Sequence[str], run: Callable[[], Any], *, is_lazy: bool
    ) -> Any:
        assert self.seen is not None
        change = self._watch.describe_change()
        variables = conditions.changes_between(self._variables, conditions.read_variables())
        is_new_library = module.partition(".")[0] not in sys.modules
        modules_before = set(sys.modules)
        began_at = time.monotonic()
        try:
            result = self._run_untracked(run)
        except BaseException:
            if sys.modules.keys() != modules_before:
                self._end_record(f"the import of {module} raises")
            raise
        seconds = time.monotonic() - began_at

        self._checks += 1
        if change:
            self._end_record(f"the application {change} before it imports {module}")
        elif self._checks > _MAX_CHECKS:
            self._end_record("")
        else:
            if not is_lazy or is_new_library or variables or seconds >= _MIN_LAZY_STEP_S:
                step = LibraryImport(
                    module=module,
                    names=list(names),
                    variables=variables,
                    seconds=seconds,
                    is_lazy=is_lazy,
                    is_in_constructor=self._is_in_constructor,
                )
                self.seen.imports.append(step)
                self._variables = conditions.read_variables()
            if not is_lazy:
                self._watch.add(module, is_library=True)
            self._watch.renew()
        if change and seconds < _MIN_REPORTED_S:
            self.seen.reason = ""
        return result

    def _end_record(self, reason: str) -> None:
        if self._is_recording and self.seen is not None:
            self.seen.reason = reason
        self._is_recording = False


def _resolve(name: str, package: str | None, level: int) -> str:
    """The absolute name of a relative import. Empty if it has none, so the import will raise."""
    try:
        return importlib.util.resolve_name("." * level + name, package)
    except ImportError:
        return ""


def _location_of(top_name: str) -> str | None:
    """The file of a top-level module, or a folder of a namespace package. It loads nothing."""
    if top_name in sys.modules:
        spec = conditions.namespace_of(sys.modules[top_name]).get("__spec__")
    else:
        spec = importlib.util.find_spec(top_name)
    if spec is None:
        return None
    if spec.has_location:
        return str(spec.origin)
    return next(iter(spec.submodule_search_locations or ()), None)


def _is_loaded(module: str, names: Sequence[str]) -> bool:
    if module not in sys.modules:
        return False
    namespace = conditions.namespace_of(sys.modules[module])
    return all(name in namespace or name == "*" for name in names)
