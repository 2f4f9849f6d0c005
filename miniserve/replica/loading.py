"""Loading the class or function that a replica hosts, with the arguments for its constructor."""

import socket
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

from miniserve import _context
from miniserve.app import graph, importing, stored_pickles
from miniserve.app.deployment import Application
from miniserve.app.libraries.tracking import ImportTracker
from miniserve.app.script_loading import Script
from miniserve.app.snapshot.activation import activate
from miniserve.handle import DeploymentHandle
from miniserve.instance import child
from miniserve.instance.child import Launch
from miniserve.replica import ingress
from miniserve.replica.user import UserObject
from miniserve.wire.messages import StartReplica


class BoundDeployment(NamedTuple):
    """A deployment's class or function, and what was passed to `bind`, with handles filled in."""

    func_or_class: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Loader:
    """Takes a process through the stages of a start that it has not passed yet.

    A builder has imported the application already, and the template of a model has constructed it.
    """

    def __init__(
        self,
        parent: socket.socket,
        launch: Launch,
        *,
        imported: tuple[Application[Any], ImportTracker] | None = None,
        constructed: UserObject | None = None,
    ) -> None:
        assert isinstance(launch.task, StartReplica)
        self.constructor_s = 0.0
        self._parent = parent
        self._launch = launch
        self._command = launch.task
        self._constructed = constructed
        self._app: Application[Any] | None = None
        if imported is None:
            self._tracker = new_tracker(parent, launch)
        else:
            self._app, self._tracker = imported
        self._bound: BoundDeployment

    def load(self) -> None:
        """Import the application by its import path, or else unpickle what `serve.run` sent."""
        if self._constructed is not None:
            return
        source = self._command.spec.source
        if self._app is None:
            self._tracker.start(activate(source, self._launch), self._launch.archive)
        if source.import_path:
            self._bound = self._import(source.import_path)
        else:
            self._bound = _unpickle(self._launch)
        self._tracker.begin_constructor()

    def _import(self, import_path: str) -> BoundDeployment:
        command = self._command
        app = self._app
        if app is None:
            _context.is_importing = True
            app = importing.load_application(import_path, command.spec.source.args)
        _context.is_importing = False
        deployments = graph.flatten(app, lambda callee: DeploymentHandle(callee, command.app))
        by_name = {deployment.name: deployment for deployment in deployments}
        deployment = by_name[command.spec.name]
        return BoundDeployment(deployment.func_or_class, deployment.args, deployment.kwargs)

    def new_user_object(self) -> UserObject:
        if self._constructed is not None:
            return self._constructed
        ingress.allow_awaiting_super(self._bound.func_or_class)
        return UserObject(self._bound.func_or_class)

    async def construct(self, user: UserObject) -> None:
        if self._constructed is not None:
            return
        began_at = monotonic()
        try:
            await user.construct(self._bound.args, self._bound.kwargs)
        except BaseException:
            self._tracker.stop()
            raise
        self.constructor_s = monotonic() - began_at
        seen = self._tracker.finish()
        # The replica may run for long, and its constructor may have dropped a large argument.
        del self._bound
        self._app = None
        if seen is not None:
            child.send_now(self._parent, seen)


def new_tracker(parent: socket.socket, launch: Launch) -> ImportTracker:
    on_diverged = partial(child.send_and_exit, parent)
    return ImportTracker(should_record=launch.records_imports, on_diverged=on_diverged)


def _unpickle(launch: Launch) -> BoundDeployment:
    assert launch.pickled is not None
    _context.is_unpickling = True
    if launch.definitions:
        script = Script(launch.pickled, launch.definitions)
        script.expose()
        loaded = script.load_deployment()
    else:
        loaded = stored_pickles.loads(Path(launch.pickled).read_bytes())
    _context.is_unpickling = False
    return BoundDeployment(*loaded)
