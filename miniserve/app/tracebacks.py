"""Formats a user's exception for a person to read, in a log or in an error message."""

import os
import traceback

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def user_traceback(error: BaseException) -> str:
    """Format the traceback without the frames of miniserve and of the import system."""
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not _is_internal(frame.filename)]
        if part.__cause__ is not None:
            pending.append(part.__cause__)
        if part.__context__ is not None:
            pending.append(part.__context__)
        if part.exceptions is not None:  # The members of an exception group.
            pending.extend(part.exceptions)
    return "".join(summary.format()).rstrip()


def has_user_frames(error: BaseException) -> bool:
    """True if the error passed through code outside miniserve and the import system."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(not _is_internal(frame.filename) for frame in frames)


def _is_internal(filename: str) -> bool:
    if filename.startswith(_PACKAGE_FOLDER):
        return True
    return filename.startswith("<frozen importlib") or filename.endswith("importlib/__init__.py")
