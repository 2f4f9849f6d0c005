"""Watches the files of a target, for `run --reload`."""

import os

from miniserve.app import archive
from miniserve.cli.inputs.submission import Submission
from miniserve.exceptions import MiniserveError

# How long one check waits for a change. Events are printed between checks.
_CHECK_TIMEOUT_MS = 200


class SaveWatcher:
    """Notices changes to Python files, to the config file, and to any file in a working_dir."""

    def __init__(self, submission: Submission) -> None:
        import watchfiles

        self._working_dirs = tuple(_working_dirs(submission))
        self._suffixes: tuple[str, ...] = (".py",)
        folders = [*submission.folders, *self._working_dirs]
        if submission.config_file:
            folders.append(os.path.abspath(submission.config_file.parent))
            self._suffixes += (submission.config_file.name,)

        self._changes = watchfiles.watch(
            *filter(os.path.exists, folders),
            rust_timeout=_CHECK_TIMEOUT_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        try:
            next(self._changes)  # This starts the watch, so that no later save is missed.
        except OSError as error:
            raise MiniserveError(f"--reload cannot watch {', '.join(folders)}: {error}") from None

    def was_saved(self) -> bool:
        """True if a file has changed since the last call. If none has, wait a moment for one."""
        return any(self._is_relevant(path) for _, path in next(self._changes))

    def _is_relevant(self, path: str) -> bool:
        return path.endswith(self._suffixes) or path.startswith(self._working_dirs)


def _working_dirs(submission: Submission) -> list[str]:
    folders = []
    for app in submission.config["applications"]:
        working_dir = app.get("runtime_env", {}).get("working_dir")
        if working_dir:
            folders.append(archive.resolve_path(working_dir, submission.folders))
    return folders
