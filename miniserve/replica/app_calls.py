"""The process that answers `CallInApp`. It runs autoscaling policies, and reads gRPC services."""

import pkgutil
import socket
from typing import Any, NoReturn

from miniserve import _context
from miniserve.app.snapshot.activation import activate
from miniserve.app.tracebacks import has_user_frames, user_traceback
from miniserve.instance import child
from miniserve.replica import logs
from miniserve.wire.messages import Answer, CallInApp


def main(parent: socket.socket) -> NoReturn:
    launch = child.start_up(parent)
    logs.configure_for_start_up(None)
    _context.is_importing = True
    activate(launch.source, launch)
    callee: Any = None
    while True:
        try:
            question = child.read_message(parent)
        except EOFError:
            child.exit_now(0)
        assert isinstance(question, CallInApp)
        try:
            callee = callee or pkgutil.resolve_name(question.entry)(question.setup)
            answer = Answer(ref=question.ref, value=callee(question.argument))
        except BaseException as error:  # The user's code may even raise SystemExit.
            text = user_traceback(error) if has_user_frames(error) else str(error)
            answer = Answer(ref=question.ref, error=text, is_bad_input=True)
        child.send_now(parent, answer)
