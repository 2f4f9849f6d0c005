"""Watches the files of a target, for `run --reload`."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from miniserve.app.snapshot.capture import resolve_path
from miniserve.cli.inputs.submission import Submission
from miniserve.exceptions import MiniserveError

# How long one check waits for a change. Events are printed between checks.
_CHECK_TIMEOUT_MS = 200


class SaveWatcher:
    """Notices changes to the config file and to whatever a snapshot of the target may hold."""

    def __init__(self, submission: Submission) -> None:
        self._working_dirs = tuple(_working_dirs(submission))
        self._suffixes: tuple[str, ...] = (".py",)
        self._files: set[str] = set()
        """The files that deploys have copied, which need not end in .py."""
        self._watches: list[Iterator[set[tuple[Any, str]]]] = []
        self._trees = [*submission.folders, *self._working_dirs]
        """The folders that are watched with all that is below them."""
        self._flat_folders: set[str] = set()
        if submission.config_file:
            self._trees.append(os.path.abspath(submission.config_file.parent))
            self._suffixes += (submission.config_file.name,)
        self._watch(self._trees, recursive=True)

    def follow(self, copied: Iterable[str]) -> None:
        """Also watch the files of a snapshot that lie outside the folders of the target."""
        paths = set(copied)
        paths |= set(map(os.path.realpath, paths))  # An edit is reported where the real file is.
        self._files |= paths
        # A folder of single modules may be the home folder, so nothing below it is watched.
        folders = set(map(os.path.dirname, paths)) - self._flat_folders
        outside = [folder for folder in folders if not self._is_in_tree(folder)]
        self._flat_folders.update(outside)
        self._watch(outside, recursive=False)

    def was_saved(self) -> bool:
        """True if a file has changed since the last call. If none has, wait a moment for one."""
        paths = [path for watch in self._watches for _, path in next(watch)]
        return any(map(self._is_relevant, paths))

    def _watch(self, folders: list[str], *, recursive: bool) -> None:
        import watchfiles

        folders = list(filter(os.path.exists, folders))
        if not folders:
            return
        timeout_ms = _CHECK_TIMEOUT_MS
        if self._watches:
            timeout_ms = 1  # Only the first watch waits, so that more of them do not slow a check.
        changes = watchfiles.watch(
            *folders,
            recursive=recursive,
            rust_timeout=timeout_ms,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            next(changes)  # This starts the watch, so that no later save is missed.
        except OSError as error:
            raise MiniserveError(f"--reload cannot watch {', '.join(folders)}: {error}") from None
        self._watches.append(changes)

    def _is_in_tree(self, folder: str) -> bool:
        return any(Path(folder).is_relative_to(tree) for tree in self._trees)

    def _is_relevant(self, path: str) -> bool:
        if path in self._files:
            return True
        return path.endswith(self._suffixes) or path.startswith(self._working_dirs)


def _working_dirs(submission: Submission) -> list[str]:
    folders = []
    for app in submission.config["applications"]:
        working_dir = app.get("runtime_env", {}).get("working_dir")
        if working_dir:
            folders.append(resolve_path(working_dir, submission.folders))
    return folders
