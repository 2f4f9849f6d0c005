"""Loading the class or function that a replica hosts."""

from pathlib import Path
from typing import Any

from miniserve import _context
from miniserve.app import graph, importing, stored_pickles
from miniserve.handle import DeploymentHandle
from miniserve.instance.child import Launch
from miniserve.wire.messages import StartReplica

Recipe = tuple[Any, tuple[Any, ...], dict[str, Any]]


def _import(launch: Launch, task: StartReplica) -> Recipe:
    source = task.spec.source
    importing.set_up_paths(source, launch.archive)
    _context.is_importing = True
    if source.import_path:
        app = importing.load_application(source.import_path, source.args)
        deployments = graph.flatten(app, lambda callee: DeploymentHandle(callee, task.app))
        bound = {one.name: one for one in deployments}[task.spec.name]
        recipe = bound.target, bound.args, bound.kwargs
    else:
        recipe = stored_pickles.loads(Path(launch.pickled or "").read_bytes())
    _context.is_importing = False
    return recipe
