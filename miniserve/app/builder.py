"""The builder: a short-lived process that imports an application and answers with its spec.

The worker starts one for each `Build` message, so that neither the controller nor the command line
ever imports a user's code. `serve.run` needs no builder: see `api/describe.py`.
"""

import atexit
import logging
import os
import signal
import socket
from logging.handlers import BufferingHandler
from typing import NoReturn

from miniserve import _context
from miniserve.app import graph, importing
from miniserve.app.snapshot.activation import activate
from miniserve.app.snapshot.import_watch import ImportWatch
from miniserve.app.tracebacks import has_user_frames, user_traceback
from miniserve.exceptions import ConfigError
from miniserve.instance import child
from miniserve.instance.child import Launch
from miniserve.instance.client import Client
from miniserve.spec import AppSpec, Source
from miniserve.wire.channel import Channel
from miniserve.wire.event_loop import run
from miniserve.wire.messages import Answer, Build, Message

# The log handler discards what it holds when it reaches this many records.
_MAX_WARNINGS = 1000
_EXIT_HOOKS_TIMEOUT_S = 5

log = logging.getLogger("miniserve")


def main(parent: socket.socket) -> NoReturn:
    """The entry point of the process. `parent` is its socket to the worker."""
    launch = child.start_up(parent)
    # Before any event loop starts, since a module may run one of its own as it is imported.
    answer = _build(launch)
    run(_send_answer(parent, answer))
    _run_exit_hooks()
    child.exit_now(0)


def _run_exit_hooks() -> None:
    """Clean up after the import, which may have made a temporary directory, for example."""
    signal.alarm(_EXIT_HOOKS_TIMEOUT_S)  # The deploy waits for this process to end.
    vars(atexit)["_run_exitfuncs"]()


def _build(launch: Launch) -> Answer:
    """Return the spec with the warnings that miniserve logged meanwhile, or else the error."""
    task = launch.task
    assert isinstance(task, Build)
    _context.is_importing = True
    log_handler = BufferingHandler(_MAX_WARNINGS)
    log.handlers = [log_handler]
    tree = activate(task.source, launch)
    watch = ImportWatch(tree, launch.archive)
    try:
        spec = _import_and_describe(task)
        added_files = _complete_snapshot(task.source, watch, launch)
    except BaseException as error:  # The user's module may even raise SystemExit.
        text = _explain(error, task) + _missing_folder_hint(watch)
        return Answer(ref=0, error=text, is_bad_input=isinstance(error, ConfigError))
    for deployment in spec.deployments:
        deployment.source = task.source
    warnings = sorted({record.getMessage() for record in log_handler.buffer})
    value = {"spec": spec.model_dump(mode="json"), "warnings": warnings, "added_files": added_files}
    return Answer(ref=0, value=value)


def _import_and_describe(task: Build) -> AppSpec:
    source = task.source
    assert source.import_path is not None
    # The path is part of the version, so `main`, `main.app` and `main:app` must become one form.
    source.import_path, _ = importing.find_target(source.import_path)
    app = importing.load_application(source.import_path, source.args)
    # No constructor runs here, so a name can stand in for each handle.
    deployments = graph.flatten(app, make_handle=str)
    return graph.describe(deployments, task.app, source)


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


async def _send_answer(parent: socket.socket, answer: Answer) -> None:
    channel = await Channel(_ignore_message).adopt(parent)
    channel.send(answer)
    channel.close()
    await channel.closed.wait()


def _ignore_message(channel: Channel, message: Message) -> None:
    """A builder expects no message after `Launch`."""
