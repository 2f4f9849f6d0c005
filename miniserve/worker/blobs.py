"""This node's copies of the controller's blobs: snapshots of code, and pickled deployments."""

import os
import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable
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

    async def get(self, name: str, *, unpack: bool) -> str:
        """The path of a blob's file, or with `unpack` of a folder that holds its contents."""
        path = self._folder / name
        if unpack:
            path = self._folder / f"{name}.d"
        async with self._fetch_locks[name]:
            if not path.exists():
                data = await self._fetch(name)
                pinned = set().union(*self._pins.values())
                await anyio.to_thread.run_sync(
                    self._store, path, data, unpack, pinned, limiter=self._single_writer
                )
        return str(path)

    def _store(self, path: Path, data: bytes, unpack: bool, pinned: set[str]) -> None:
        """Make room, and write a blob so that its path appears only when it is complete."""
        self._folder.mkdir(exist_ok=True)
        self._evict(pinned)
        draft = path.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)  # A full disk may have left one.
        if unpack:
            archive.unpack(data, draft)
        else:
            draft.write_bytes(data)
        draft.rename(path)

    def _evict(self, pinned: set[str]) -> None:
        oldest_first = sorted(self._folder.iterdir(), key=os.path.getmtime)
        for path in oldest_first[:-_KEPT_BLOBS]:
            if path.stem in pinned:
                continue
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
