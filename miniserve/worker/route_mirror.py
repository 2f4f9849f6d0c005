"""Writing the node's route cache, which `routing/route_cache.py` describes."""

import contextlib
from pathlib import Path

from miniserve.routing.route_cache import Cached, name_of
from miniserve.wire.messages import DeploymentKey, Directory, Route, RouteChange, ordinary_key


class RouteMirror:
    """Keeps a file for the latest message of each name."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._messages: dict[str, Cached] = {}
        self._editable: dict[DeploymentKey, Route] = {}
        """The routes that a change may follow. They include those of retiring deployments."""

    def update(self, message: Cached) -> None:
        name = name_of(message)
        self._messages[name] = message
        self._write(name)
        if isinstance(message, Directory):
            self._forget_routes_outside(message)
        elif isinstance(message, Route) and message.replicas:
            self._editable[message.key] = message
        elif isinstance(message, Route):
            self._editable.pop(message.key, None)

    def apply(self, change: RouteChange) -> None:
        self.update(change.apply_to(self._editable[change.route.key]))

    def write_all(self) -> None:
        for name in self._messages:
            self._write(name)

    def _write(self, name: str) -> None:
        draft = self._folder / "draft"
        try:
            self._folder.mkdir(exist_ok=True)
            draft.write_text(self._messages[name].model_dump_json(), "utf-8")
            draft.replace(self._folder / name)
        except OSError:  # On a full disk, readers are better off with no file than an old one.
            self._remove(name)

    def _forget_routes_outside(self, directory: Directory) -> None:
        for name, message in list(self._messages.items()):
            if isinstance(message, Route):
                app, deployment = ordinary_key(message.key)
                if deployment not in directory.deployments.get(app, ()):
                    del self._messages[name]
                    self._remove(name)

    def _remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self._folder / name).unlink()
