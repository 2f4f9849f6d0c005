"""The template of libraries, which takes the steps of a plan and runs none of the user's code.

A fork of it must not differ from a fresh process that has taken the same steps. So besides the
hazards of any fork, it refuses a step that has any of these effects:

- It keeps a value that differs between processes, such as a UUID or the pid.
- It changes a setting of the process that the user's code may have changed first.
- It imports the user's code, which belongs to a version.
"""

import gc
import logging
import os
import random
import signal
import socket
import stat
import sys
import time
from typing import Any, NoReturn

from miniserve.app.libraries import conditions, tracking
from miniserve.app.libraries.tracking import Preloaded
from miniserve.app.snapshot import activation, own_code
from miniserve.app.snapshot.tree import is_within
from miniserve.instance import child
from miniserve.warm import forks, hazards
from miniserve.warm.hazards import Hazards
from miniserve.warm.randomness import Randomness
from miniserve.wire.messages import LibraryImport, TemplateReady, TemplateRefused
from miniserve.worker.fork_protocol import ForkRequest

# These draw values as they are imported, but only for keys in a dictionary, for examples, or to
# notice a fork.
_HARMLESS_DRAWERS = frozenset(
    {
        "filelock",
        "fsspec",
        "huggingface_hub",
        "joblib",
        "opentelemetry",
        "pandas",
        "rich",
        "scipy",
        "sklearn",
        "sympy",
        "torch",
        "transformers",
    }
)
_CHANGING_FOLDERS = ("/proc/", "/sys/", "/dev/")

_Signature = tuple[int, int, int] | frozenset[str] | None
_sources: dict[str, _Signature] = {}
"""The files and folders that the steps have read. A template that is forked from this adds more."""


def main(parent: socket.socket, requests: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    # A fork begins with these, and its own code then sets the others.
    first_variables = conditions.read_variables()
    if tracking.preloaded:
        _change_variables_to(tracking.preloaded[-1].variables_after)
    else:
        activation.use_libraries_only(launch.source)

    importer = _Importer(launch.archive)
    for step in launch.imports:
        hazard = importer.take(step)
        if hazard is not None:
            reason = f"importing {step.module} {hazard}"
            child.send_now(parent, TemplateRefused(position=len(tracking.preloaded), reason=reason))
            child.exit_now(0)
    importer.finish()

    def prepare_child(request: ForkRequest) -> None:
        _change_variables_to(first_variables)
        os.environ.update(request.env)
        if request.cwd:
            os.chdir(request.cwd)
        hazards.separate_read_positions()
        importer.randomness.renew()

    child.send_now(parent, TemplateReady(seconds=[one.step.seconds for one in tracking.preloaded]))
    forks.serve(parent, requests, find_obstacle=_find_changed_source, prepare_child=prepare_child)


def _change_variables_to(variables: conditions.Variables) -> None:
    conditions.apply_changes(conditions.changes_between(conditions.read_variables(), variables))


class _Importer:
    """Takes steps, and watches what each does."""

    def __init__(self, working_dir: str | None) -> None:
        self.randomness = Randomness()
        self._working_dir = working_dir
        self._hazards = Hazards()
        self._top_names: set[str] = set()
        self._read_paths: set[str] = set()
        self._is_importing = False
        sys.addaudithook(self._on_audit_event)
        for entry in sys.path:
            if not own_code.is_own_path(entry):
                _sources.setdefault(entry, _signature(entry))
        gc.disable()  # Collecting during an import finds little, and takes a tenth of its time.

    def _on_audit_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not self._is_importing:
            return
        if event == "import" and "." not in arguments[0]:
            self._top_names.add(arguments[0])
        elif event == "open" and isinstance(arguments[0], str | os.PathLike):
            path, _, flags = arguments
            if flags & os.O_ACCMODE == os.O_RDONLY:
                self._read_paths.add(os.path.abspath(path))

    def take(self, step: LibraryImport) -> str | None:
        """Import. Returns what makes the step unfit for a template, or None if nothing does."""
        conditions.apply_changes(step.variables)
        variables_before = conditions.read_variables()
        settings_before = _process_settings()
        random_state = random.getstate()
        modules_before = set(sys.modules)
        self._top_names = set()
        self._read_paths = set()
        self.randomness.draws.clear()

        began_at = time.monotonic()
        self._is_importing = True
        try:
            with self.randomness.watch():
                __import__(step.module, fromlist=step.names)
        except BaseException as error:
            return f"raises {type(error).__name__} in a template"
        finally:
            self._is_importing = False
        seconds = time.monotonic() - began_at

        new_modules = sys.modules.keys() - modules_before
        hazard = self._find_hazard(new_modules, settings_before)
        if hazard is not None:
            return hazard
        self._note_sources(new_modules)
        top_names = self._top_names | {name for name in new_modules if "." not in name}
        entry = Preloaded(
            step.model_copy(update={"seconds": seconds}),
            variables_before,
            conditions.read_variables(),
            top_names,
            uses_random=random.getstate() != random_state,
        )
        tracking.preloaded.append(entry)
        return None

    def _find_hazard(self, new_modules: set[str], settings_before: dict[str, object]) -> str | None:
        left = self._hazards.find()
        if left:
            return f"leaves {', '.join(left)}"
        for name, value in _process_settings().items():
            if value != settings_before.get(name, value):
                return f"changes {name}"
        for package, function in self.randomness.draws:
            if package not in _HARMLESS_DRAWERS and package not in sys.stdlib_module_names:
                return f"calls {function}() in {package}, whose result must differ between replicas"
        for name in sorted(new_modules):
            file = conditions.namespace_of(sys.modules[name]).get("__file__")
            if isinstance(file, str) and os.path.isabs(file) and own_code.is_own_path(file):
                return f"imports {name}, which is not an installed library"
        if self._working_dir and any(
            is_within(path, self._working_dir) for path in self._read_paths
        ):
            return "reads a file of the working_dir"
        return None

    def _note_sources(self, new_modules: set[str]) -> None:
        paths = {path for path in self._read_paths if not path.endswith(".pyc")}
        for name in new_modules:
            file = conditions.namespace_of(sys.modules[name]).get("__file__")
            if isinstance(file, str):
                paths.add(file)
        for path in paths:
            if not path.startswith(_CHANGING_FOLDERS) and not os.path.isdir(path):
                _sources.setdefault(path, _signature(path))

    def finish(self) -> None:
        self._hazards.stop()
        self.randomness.prepare()


def _process_settings() -> dict[str, object]:
    """By a name for people."""
    settings: dict[str, object] = {
        "the root logger": (list(logging.root.handlers), logging.root.level),
        "a signal handler": [signal.getsignal(number) for number in signal.valid_signals()],
        "the working folder": os.getcwd(),
        "sys.stdout": (sys.stdout, sys.stderr),
    }
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random is not None:
        _, key, position, *_ = numpy_random.get_state()
        settings["NumPy's random state"] = key.tobytes(), position
    torch = sys.modules.get("torch")
    if torch is not None:
        settings["PyTorch's random seed"] = torch.initial_seed()
    return settings


def _signature(path: str) -> _Signature:
    try:
        status = os.stat(path)
    except OSError:
        return None
    if stat.S_ISDIR(status.st_mode):  # Installing a package adds a name to its folder.
        return frozenset(os.listdir(path)) - {"__pycache__"}
    return status.st_ino, status.st_size, status.st_ctime_ns


def _find_changed_source() -> str | None:
    """A fresh process would see an upgraded library, so a fork must too."""
    for path, signature in _sources.items():
        if _signature(path) != signature:
            return f"{path} has changed"
    return None
