"""This node's copies of the controller's blobs: snapshots of code, and pickled deployments."""

import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.app import archive

_KEPT_BLOBS = 50
"""Blobs older than this many are removed unless they are pinned. They can be fetched again."""


class BlobCache:
    """A folder of blobs, each of which is fetched when it is first needed."""

    def __init__(self, folder: Path, fetch: Callable[[str], Awaitable[bytes]]) -> None:
        self._folder = folder
        self._fetch = fetch
        self._fetch_locks: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._single_writer = anyio.CapacityLimiter(1)
        self._pins: dict[object, set[str]] = {}

    def pin(self, owner: object, names: set[str]) -> None:
        """Keep these blobs from being removed, until `unpin(owner)`."""
        self._pins[owner] = names

    def unpin(self, owner: object) -> None:
        self._pins.pop(owner, None)

    async def file(self, name: str) -> str:
        """The path of a file with the blob's bytes."""
        path = self._folder / name
        async with self._fetch_locks[name]:
            if not path.exists():
                data = await self._fetch(name)
                await self._store(path, lambda draft: draft.write_bytes(data))
        return str(path)

    async def unpacked(self, name: str, archives: Mapping[str, str]) -> str:
        """The path of a folder that is pinned as `name`. `archives` has each blob's place in it."""
        path = self._folder / f"{name}.d"
        async with self._fetch_locks[name]:
            if not path.exists():
                contents = [(await self._fetch(blob), place) for blob, place in archives.items()]

                def unpack(draft: Path) -> None:
                    for data, place in contents:
                        archive.unpack(data, draft / place)

                await self._store(path, unpack)
        return str(path)

    async def _store(self, path: Path, write: Callable[[Path], object]) -> None:
        """Make room, and write a file or a folder so that it appears only when it is complete."""
        pinned = set().union(*self._pins.values())

        def store() -> None:
            self._folder.mkdir(exist_ok=True)
            self._evict(pinned)
            draft = path.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)  # A full disk may have left one.
            write(draft)
            draft.rename(path)

        await anyio.to_thread.run_sync(store, limiter=self._single_writer)

    def _evict(self, pinned: set[str]) -> None:
        oldest_first = sorted(self._folder.iterdir(), key=os.path.getmtime)
        for path in oldest_first[:-_KEPT_BLOBS]:
            if path.stem in pinned:
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
