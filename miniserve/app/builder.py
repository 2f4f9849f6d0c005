"""A build: importing an application, and describing it as a spec.

The worker starts a builder (`replica/builder.py`) for each `Build` message, so that neither the
controller nor the command line ever imports a user's code. `serve.run` needs no builder: see
`api/describe.py`.
"""

import logging
import os
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

from miniserve import _context
from miniserve.app import graph, importing
from miniserve.app.deployment import Application
from miniserve.app.libraries.tracking import ImportTracker
from miniserve.app.snapshot.activation import activate
from miniserve.app.snapshot.import_watch import ImportWatch
from miniserve.app.tracebacks import has_user_frames, user_traceback
from miniserve.exceptions import ConfigError
from miniserve.instance.child import Launch
from miniserve.instance.client import Client
from miniserve.spec import Source
from miniserve.wire.messages import Answer, Build

# The log handler discards what it holds when it reaches this many records.
_MAX_WARNINGS = 1000

log = logging.getLogger("miniserve")


class Built(NamedTuple):
    answer: Answer
    """The spec with the warnings that miniserve logged meanwhile, or else the error."""
    app: Application[Any] | None = None
    """None if the import failed, or if a replica would read other files than it did."""


def build(launch: Launch, tracker: ImportTracker) -> Built:
    task = launch.task
    assert isinstance(task, Build)
    _context.is_importing = True
    log_handler = BufferingHandler(_MAX_WARNINGS)
    log.handlers = [log_handler]
    tree = activate(task.source, launch)
    watch = ImportWatch(tree, launch.archive, launch.py_modules)
    tracker.start(tree, launch.archive)
    try:
        app = _import(task.source)
        tracker.begin_constructor()
        # No constructor runs here, so a name can stand in for each handle.
        spec = graph.describe(graph.flatten(app, make_handle=str), task.app, task.source)
        added_files = _complete_snapshot(task.source, watch, launch)
    except BaseException as error:  # The user's module may even raise SystemExit.
        text = _explain(error, task) + _missing_folder_hint(watch)
        return Built(Answer(ref=0, error=text, is_bad_input=isinstance(error, ConfigError)))
    for deployment in spec.deployments:
        deployment.source = task.source
    warnings = sorted({record.getMessage() for record in log_handler.buffer})
    value = {"spec": spec.model_dump(mode="json"), "warnings": warnings, "added_files": added_files}
    return Built(Answer(ref=0, value=value), None if added_files else app)


def _import(source: Source) -> Application[Any]:
    assert source.import_path is not None
    # The path is part of the version, so `main`, `main.app` and `main:app` must become one form.
    source.import_path, _ = importing.find_target(source.import_path)
    return importing.load_application(source.import_path, source.args)


def _complete_snapshot(source: Source, watch: ImportWatch, launch: Launch) -> list[str]:
    """Add to `source` the code that the import has shown to be missing, and return its paths."""
    scan = watch.scan()
    source.extras_changed_at = max(source.extras_changed_at or 0, scan.extra.changed_at())
    if scan.extra:
        source.extra_archives.append(Client.of_node(launch.settings).upload(scan.extra.pack()))
    for warning in scan.warnings:
        log.warning("%s", warning)
    return sorted(scan.extra.files)


def _missing_folder_hint(watch: ImportWatch) -> str:
    missing = [folder for folder in watch.added_folders() if not os.path.exists(folder)]
    if not missing:
        return ""
    return (
        f"\nThe application adds {missing[0]} to sys.path, and the head has no such folder. "
        "To have a folder's code copied, put it on PYTHONPATH when you deploy."
    )


def _explain(error: BaseException, task: Build) -> str:
    """Return the text for the person who deploys, with a traceback if their code raised."""
    # A module with a syntax error never ran, so it has no frame.
    if has_user_frames(error) or isinstance(error, SyntaxError):
        return f"importing {task.source.import_path} failed:\n{user_traceback(error)}"
    if isinstance(error, ConfigError):
        return str(error)
    return user_traceback(error)
