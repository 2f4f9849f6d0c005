"""Finds the git commit of an application's folder, for the history of its deploys."""

import subprocess

# The commit is only a note in the history, so a slow repository must not hold up a deploy.
_TIMEOUT_S = 5


def commit_of(folder: str) -> str:
    """Return the short hash of HEAD, with "-dirty" if the folder has uncommitted changes.

    The result is empty if git is not installed, or if it knows no commit for the folder.
    """
    try:
        commit = _git(folder, "rev-parse", "--short", "HEAD")
        changes = _git(folder, "status", "--porcelain", "--", ".")
    except (OSError, subprocess.SubprocessError):
        return ""
    if changes:
        return f"{commit}-dirty"
    return commit


def _git(folder: str, *arguments: str) -> str:
    # By default, `git status` locks the index, which can make the user's own git command fail.
    command = ["git", "--no-optional-locks", "-C", folder, *arguments]
    ended = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_TIMEOUT_S
    )
    return ended.stdout.decode(errors="replace").strip()
