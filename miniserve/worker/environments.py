"""What a replica or a builder needs on this node before it can start: its code and its setup."""

import contextlib
import os
import sys
from collections.abc import Awaitable, Callable, Container
from dataclasses import dataclass
from pathlib import Path

from miniserve.app.snapshot import tree
from miniserve.exceptions import MiniserveError
from miniserve.instance import home
from miniserve.instance.child import Launch
from miniserve.instance.settings import NodeSettings
from miniserve.spec import DeploymentSpec, Source, digest
from miniserve.wire.messages import Build, StartReplica
from miniserve.worker import variables, virtualenvs
from miniserve.worker.blobs import BlobCache
from miniserve.worker.spawner import ProcessSetup
from miniserve.worker.variables import Reservation


@dataclass(frozen=True)
class Environment:
    """What a process starts with on this node."""

    launch: Launch
    """Its first message, with the paths of its code."""
    setup: ProcessSetup


class Environments:
    """Prepares environments, and keeps their files for as long as their owners need them."""

    def __init__(
        self, settings: NodeSettings, fetch_blob: Callable[[str], Awaitable[bytes]]
    ) -> None:
        self._settings = settings
        self._blobs = BlobCache(Path(settings.blobs_folder), fetch_blob)
        self._latest: set[tuple[str, str]] = set()
        """The owners of the last code that each deployment ran, which its next start may need."""
        self._virtualenvs_folder = Path(settings.home, home.ENVIRONMENTS_FOLDER)

    async def prepare(
        self, owner: object, task: StartReplica | Build, reservation: Reservation | None
    ) -> Environment:
        """Fetch the blobs and install the packages. Raises MiniserveError or OSError.

        Whether or not this succeeds, call `release(owner)` once no process needs the result.
        """
        spec = _spec_of(task)
        source = spec.source
        tree_archives = _archives_of_tree(source)
        tree_name = digest(tree_archives)
        self._pin(owner, spec)
        self._pin((task.app, spec.name), spec)
        self._latest.add((task.app, spec.name))

        launch = Launch(settings=self._settings, task=task)
        if tree_archives:
            launch.tree = await self._blobs.unpacked(tree_name, tree_archives)
        if source.archive and source.is_working_dir:
            launch.archive = await self._blobs.unpacked(source.archive, {source.archive: ""})
        for name in source.py_modules:
            launch.py_modules.append(await self._blobs.unpacked(name, {name: ""}))
        if spec.pickled:
            launch.pickled = await self._blobs.file(spec.pickled)
        if spec.definitions:
            launch.definitions = await self._blobs.file(spec.definitions)
        return Environment(launch, await self._setup_for(source, launch.archive, reservation))

    def share(self, owner: object, environment: Environment) -> None:
        """Keep the files of an environment that has been prepared, until `release(owner)`."""
        assert environment.launch.task is not None
        self._pin(owner, _spec_of(environment.launch.task))

    def _pin(self, owner: object, spec: DeploymentSpec) -> None:
        self._blobs.pin(owner, {digest(_archives_of_tree(spec.source)), *spec.blobs})

    def release(self, owner: object) -> None:
        self._blobs.unpin(owner)

    def keep_only_apps(self, apps: Container[str]) -> None:
        """Let the files of all other applications go, once no process uses them."""
        for owner in list(self._latest):
            app, _ = owner
            if app not in apps:
                self._latest.remove(owner)
                self.release(owner)

    async def remove_unused_files(self) -> None:
        with contextlib.suppress(OSError):
            await self._blobs.remove_unpinned()

    async def restore_files(self) -> None:
        """If this fails, as without the controller, the next start tries again."""
        with contextlib.suppress(OSError, MiniserveError):
            await self._blobs.restore_pinned()

    async def _setup_for(
        self, source: Source, working_dir: str | None, reservation: Reservation | None
    ) -> ProcessSetup:
        app_folder = source.folder or source.cwd
        working_folder = None
        if working_dir:
            app_folder = working_dir
            working_folder = working_dir
        elif os.path.isdir(source.cwd):  # It may exist only on the machine that deployed.
            working_folder = source.cwd

        python = None
        if source.env_vars:
            # Python and its libraries read some variables only as they start, before any fork.
            python = sys.executable
        added = variables.for_process(source.env_vars, working_folder, reservation, os.environ)
        setup = ProcessSetup(python, working_folder, added)
        if not source.pip:
            return setup
        return await virtualenvs.with_packages(
            setup, source.pip, list(source.env_vars), app_folder, self._virtualenvs_folder
        )


def _spec_of(task: StartReplica | Build) -> DeploymentSpec:
    if isinstance(task, Build):
        return DeploymentSpec(name=task.app, source=task.source)
    return task.spec


def _archives_of_tree(source: Source) -> dict[str, str]:
    """From each archive of the snapshot's tree to the folder in the tree that it is unpacked in."""
    archives = {}
    if source.archive and not source.is_working_dir:
        archives[source.archive] = tree.FILES + os.path.abspath(source.folder)
    return archives | dict.fromkeys(source.extra_archives, "")
