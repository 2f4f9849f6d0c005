"""This node's copies of the controller's blobs: snapshots of code, and pickled deployments."""

import os
import shutil
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import anyio.to_thread

from miniserve.app import archive


@dataclass
class _Entry:
    """A file with one blob's bytes, or a folder in which several archives are unpacked."""

    path: Path
    archives: Mapping[str, str] | None
    """For a folder: each blob's place in it."""
    files: list[str] = field(default_factory=list)
    """The paths that were written. Empty until the entry has been stored."""
    lock: anyio.Lock = field(default_factory=anyio.Lock)

    def is_complete(self) -> bool:
        return bool(self.files) and all(map(os.path.lexists, self.files))


class BlobCache:
    """A folder of blobs. Each is fetched when it is needed, and stays for as long as it is pinned.

    A cleaner of temporary files may remove any file. So an entry is checked at each use.
    """

    def __init__(self, folder: Path, fetch: Callable[[str], Awaitable[bytes]]) -> None:
        self._folder = folder
        self._fetch = fetch
        self._entries: dict[str, _Entry] = {}
        self._single_writer = anyio.CapacityLimiter(1)
        self._pins: dict[object, set[str]] = {}

    def pin(self, owner: object, names: set[str]) -> None:
        """Keep these blobs from being removed, until `unpin(owner)`."""
        self._pins[owner] = names

    def unpin(self, owner: object) -> None:
        self._pins.pop(owner, None)

    async def file(self, name: str) -> str:
        """The path of a file with the blob's bytes."""
        self._entries.setdefault(name, _Entry(self._folder / name, None))
        return await self._provide(name)

    async def unpacked(self, name: str, archives: Mapping[str, str]) -> str:
        """The path of a folder that is pinned as `name`. `archives` has each blob's place in it."""
        self._entries.setdefault(name, _Entry(self._folder / f"{name}.d", archives))
        return await self._provide(name)

    async def restore_pinned(self) -> None:
        """Put back the files that running processes may still open."""
        for name in self._pinned() & self._entries.keys():
            await self._provide(name)

    async def remove_unpinned(self) -> None:
        for name in self._entries.keys() - self._pinned():
            entry = self._entries[name]
            async with entry.lock:
                if name not in self._pinned():
                    await anyio.to_thread.run_sync(_remove, entry.path)
                # A start may have pinned it meanwhile, and be waiting for the lock.
                if name not in self._pinned():
                    del self._entries[name]

    def _pinned(self) -> set[str]:
        return set().union(*self._pins.values())

    async def _provide(self, name: str) -> str:
        entry = self._entries.get(name)
        if entry is None:
            return ""
        async with entry.lock:
            if not await anyio.to_thread.run_sync(entry.is_complete):
                contents = {blob: await self._fetch(blob) for blob in entry.archives or [name]}
                await anyio.to_thread.run_sync(
                    self._store, entry, contents, limiter=self._single_writer
                )
        return str(entry.path)

    def _store(self, entry: _Entry, contents: dict[str, bytes]) -> None:
        """Write an entry so that each file appears only when it is complete."""
        self._folder.mkdir(exist_ok=True)
        draft = entry.path.with_suffix(".draft")
        try:
            if entry.archives is None:
                draft.write_bytes(contents[entry.path.name])
                draft.replace(entry.path)
                entry.files = [str(entry.path)]
                return
            for blob, place in entry.archives.items():
                archive.unpack(contents[blob], draft / place)
            entry.files = _move_missing_files(draft, entry.path)
        finally:
            _remove(draft)


def _move_missing_files(draft: Path, folder: Path) -> list[str]:
    """Complete `folder`, which may be the working folder of replicas. Return all the new paths."""
    names = [path.relative_to(draft) for path in draft.rglob("*")]
    if not folder.exists():
        draft.rename(folder)
    for name in sorted(names):  # A folder is moved with its files, which come after it.
        if not os.path.lexists(folder / name):
            (draft / name).rename(folder / name)
    return [str(folder), *(str(folder / name) for name in names)]


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
