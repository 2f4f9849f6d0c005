"""What a replica or a builder needs on this node before it can start: its code and its Python."""

import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.spec import Source
from miniserve.worker import virtualenvs
from miniserve.worker.blobs import BlobCache


@dataclass(frozen=True)
class Environment:
    """The paths on this node that a process starts with."""

    archive: str | None
    """The snapshot of the code, or the folder into which a working_dir was unpacked."""
    pickled: str | None
    """The pickled deployment from `serve.run`."""
    python: str | None
    """The interpreter to start, or None if the process can be a fork of the fork server."""


class Environments:
    """Prepares environments, and keeps their files for as long as their owners need them."""

    def __init__(
        self, settings: NodeSettings, fetch_blob: Callable[[str], Awaitable[bytes]]
    ) -> None:
        self._blobs = BlobCache(Path(settings.blobs_folder), fetch_blob)
        self._virtualenvs_folder = Path(settings.home, home.ENVIRONMENTS_FOLDER)

    async def prepare(self, owner: object, source: Source, pickled: str | None) -> Environment:
        """Fetch the blobs and install the packages. Raises MiniserveError or OSError.

        Whether or not this succeeds, call `release(owner)` once no process needs the result.
        """
        self._blobs.pin(owner, {name for name in (source.archive, pickled) if name})
        archive_path = None
        if source.archive:
            archive_path = await self._blobs.get(source.archive, unpack=source.is_working_dir)
        python = await self._python_for(source, archive_path)
        pickled_path = None
        if pickled:
            pickled_path = await self._blobs.get(pickled, unpack=False)
        return Environment(archive_path, pickled_path, python)

    def release(self, owner: object) -> None:
        self._blobs.unpin(owner)

    async def _python_for(self, source: Source, archive_path: str | None) -> str | None:
        if source.pip:
            app_folder = source.folder or source.cwd
            if archive_path and source.is_working_dir:
                app_folder = archive_path
            return await virtualenvs.python_with(source.pip, app_folder, self._virtualenvs_folder)
        if source.env_vars:
            # Python and its libraries read some variables only as they start, before any fork.
            return sys.executable
        return None
