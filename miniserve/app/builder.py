"""A short-lived process that imports a target, so that the controller and the CLI never do."""

import logging
import socket
from logging.handlers import BufferingHandler
from typing import NoReturn

from miniserve import _context
from miniserve.app import graph, importing
from miniserve.app.tracebacks import user_traceback
from miniserve.exceptions import ConfigError
from miniserve.instance import child
from miniserve.instance.child import Launch
from miniserve.wire.channel import Channel
from miniserve.wire.event_loop import run
from miniserve.wire.messages import Answer, Build, Message


def main(parent: socket.socket) -> NoReturn:
    answer = _build(child.start_up(parent))

    async def reply() -> None:
        def ignore(channel: Channel, message: Message) -> None: ...

        channel = await Channel(ignore).adopt(parent)
        channel.send(answer)
        channel.close()
        await channel.closed.wait()

    run(reply())
    child.exit_now(0)


def _build(launch: Launch) -> Answer:
    task = launch.task
    assert isinstance(task, Build) and task.source.import_path is not None
    _context.is_importing = True
    logging.getLogger("miniserve").handlers = [said := BufferingHandler(capacity=1000)]
    try:
        importing.set_up_paths(task.source, launch.archive)
        # However it was spelled, the same application is the same version.
        task.source.import_path, _ = importing.find_target(task.source.import_path)
        app = importing.load_application(task.source.import_path, task.source.args)
        # No constructor runs here, so a name can stand in for each handle.
        deployments = graph.flatten(app, make_handle=str)
        spec = graph.describe(deployments, task.app, task.source)
    except BaseException as error:
        text = user_traceback(error)
        if text.startswith("Traceback") or isinstance(error, SyntaxError):
            text = f"importing {task.source.import_path} failed:\n{text}"
        elif isinstance(error, ConfigError):
            text = str(error)
        return Answer(ref=0, error=text, is_bad_input=isinstance(error, ConfigError))
    warnings = sorted({record.getMessage() for record in said.buffer})
    return Answer(ref=0, value={"spec": spec.model_dump(mode="json"), "warnings": warnings})
