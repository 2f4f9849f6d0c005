"""The builder's process, which runs one build (`app/builder.py`) and answers with the spec.

If the user's own modules were slow to import, it then waits. The worker may make it the first
replica, so that the application is not imported a second time.
"""

import socket
import time
from typing import Any, NoReturn

from miniserve import _context
from miniserve.app import builder
from miniserve.app.deployment import Application
from miniserve.app.libraries.tracking import ImportTracker
from miniserve.instance import child
from miniserve.replica import exiting, loading, logs
from miniserve.replica import main as replica
from miniserve.wire.messages import BuilderStays, StartReplica

# After a quicker import, starting again costs less than keeping this process.
_SLOW_IMPORT_S = 0.5


def main(parent: socket.socket) -> NoReturn:
    """The entry point of the process. `parent` is its socket to the worker."""
    launch = child.start_up(parent)
    logs.configure_for_start_up(None)
    exiting.register_last_steps()
    tracker = loading.new_tracker(parent, launch)
    began_at = time.monotonic()
    answer, app = builder.build(launch, tracker)
    is_slow = time.monotonic() - began_at >= _SLOW_IMPORT_S

    if answer.error is None and tracker.seen is not None:
        child.send_now(parent, tracker.seen)
    if app is None or not is_slow or _context.was_context_missed:
        tracker.stop()
        child.send_and_exit(parent, answer)
    child.send_now(parent, BuilderStays())
    child.send_now(parent, answer)
    _become_replica(parent, app, tracker)


def _become_replica(
    parent: socket.socket, app: Application[Any], tracker: ImportTracker
) -> NoReturn:
    try:
        launch = child.read_launch(parent)
    except EOFError:  # The worker has no use for this process.
        child.run_exit_hooks()
        child.exit_now(0)
    assert isinstance(launch.task, StartReplica)
    replica.set_context(launch.task)
    replica.find_instance(launch.settings)
    logs.configure_own_loggers(None)
    replica.serve(parent, launch, loading.Loader(parent, launch, imported=(app, tracker)))
