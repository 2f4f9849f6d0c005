"""What a replica or a builder needs on this node before it can start: its code and its setup."""

import os
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.spec import Source
from miniserve.worker import variables, virtualenvs
from miniserve.worker.blobs import BlobCache
from miniserve.worker.spawner import ProcessSetup
from miniserve.worker.variables import Reservation


@dataclass(frozen=True)
class Environment:
    """What a process starts with on this node."""

    archive: str | None
    """The snapshot of the code, or the folder into which a working_dir was unpacked."""
    pickled: str | None
    """The pickled deployment from `serve.run`."""
    setup: ProcessSetup


class Environments:
    """Prepares environments, and keeps their files for as long as their owners need them."""

    def __init__(
        self, settings: NodeSettings, fetch_blob: Callable[[str], Awaitable[bytes]]
    ) -> None:
        self._blobs = BlobCache(Path(settings.blobs_folder), fetch_blob)
        self._virtualenvs_folder = Path(settings.home, home.ENVIRONMENTS_FOLDER)

    async def prepare(
        self, owner: object, source: Source, pickled: str | None, reservation: Reservation | None
    ) -> Environment:
        """Fetch the blobs and install the packages. Raises MiniserveError or OSError.

        Whether or not this succeeds, call `release(owner)` once no process needs the result.
        """
        self._blobs.pin(owner, {name for name in (source.archive, pickled) if name})
        archive_path = None
        if source.archive:
            archive_path = await self._blobs.get(source.archive, unpack=source.is_working_dir)
        setup = await self._setup_for(source, archive_path, reservation)
        pickled_path = None
        if pickled:
            pickled_path = await self._blobs.get(pickled, unpack=False)
        return Environment(archive_path, pickled_path, setup)

    def release(self, owner: object) -> None:
        self._blobs.unpin(owner)

    async def _setup_for(
        self, source: Source, archive_path: str | None, reservation: Reservation | None
    ) -> ProcessSetup:
        app_folder = source.folder or source.cwd
        working_folder = None
        if archive_path and source.is_working_dir:
            app_folder = archive_path
            working_folder = archive_path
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
