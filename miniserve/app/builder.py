"""The builder: a short-lived process that imports an application and answers with its spec.

The worker starts one for each `Build` message, so that neither the controller nor the command line
ever imports a user's code. `serve.run` needs no builder: see `api/describe.py`.
"""

import logging
import socket
from logging.handlers import BufferingHandler
from typing import NoReturn

from miniserve import _context
from miniserve.app import graph, importing
from miniserve.app.tracebacks import has_user_frames, user_traceback
from miniserve.exceptions import ConfigError
from miniserve.instance import child
from miniserve.instance.child import Launch
from miniserve.spec import AppSpec
from miniserve.wire.channel import Channel
from miniserve.wire.event_loop import run
from miniserve.wire.messages import Answer, Build, Message

# The log handler discards what it holds when it reaches this many records.
_MAX_WARNINGS = 1000


def main(parent: socket.socket) -> NoReturn:
    """The entry point of the process. `parent` is its socket to the worker."""
    launch = child.start_up(parent)
    # Before any event loop starts, since a module may run one of its own as it is imported.
    answer = _build(launch)
    run(_send_answer(parent, answer))
    child.exit_now(0)


def _build(launch: Launch) -> Answer:
    """Return the spec with the warnings that miniserve logged meanwhile, or else the error."""
    task = launch.task
    assert isinstance(task, Build)
    _context.is_importing = True
    log_handler = BufferingHandler(_MAX_WARNINGS)
    logging.getLogger("miniserve").handlers = [log_handler]
    try:
        spec = _import_and_describe(task, launch.archive)
    except BaseException as error:  # The user's module may even raise SystemExit.
        text = _explain(error, task)
        return Answer(ref=0, error=text, is_bad_input=isinstance(error, ConfigError))
    warnings = sorted({record.getMessage() for record in log_handler.buffer})
    return Answer(ref=0, value={"spec": spec.model_dump(mode="json"), "warnings": warnings})


def _import_and_describe(task: Build, archive: str | None) -> AppSpec:
    source = task.source
    assert source.import_path is not None
    importing.set_up_paths(source, archive)
    # The path is part of the version, so `main`, `main.app` and `main:app` must become one form.
    source.import_path, _ = importing.find_target(source.import_path)
    app = importing.load_application(source.import_path, source.args)
    # No constructor runs here, so a name can stand in for each handle.
    deployments = graph.flatten(app, make_handle=str)
    return graph.describe(deployments, task.app, source)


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
