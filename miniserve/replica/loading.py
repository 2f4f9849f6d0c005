"""Loading the class or function that a replica hosts, with the arguments for its constructor."""

from pathlib import Path
from typing import Any, NamedTuple

from miniserve import _context
from miniserve.app import graph, importing, stored_pickles
from miniserve.app.script_loading import Script
from miniserve.app.snapshot.activation import activate
from miniserve.handle import DeploymentHandle
from miniserve.instance.child import Launch
from miniserve.wire.messages import StartReplica


class BoundDeployment(NamedTuple):
    """A deployment's class or function, and what was passed to `bind`, with handles filled in."""

    func_or_class: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def load_deployment(command: StartReplica, launch: Launch) -> BoundDeployment:
    """Import the application by its import path, or else unpickle what `serve.run` sent."""
    source = command.spec.source
    activate(source, launch)
    if not source.import_path:
        return _unpickle(launch)
    _context.is_importing = True
    app = importing.load_application(source.import_path, source.args)
    _context.is_importing = False
    deployments = graph.flatten(app, lambda callee: DeploymentHandle(callee, command.app))
    by_name = {deployment.name: deployment for deployment in deployments}
    deployment = by_name[command.spec.name]
    return BoundDeployment(deployment.func_or_class, deployment.args, deployment.kwargs)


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
