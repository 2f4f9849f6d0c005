"""Tracebacks for people."""

import os
import traceback

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


def user_traceback(error: BaseException) -> str:
    """The traceback without miniserve's frames, or the import system's."""
    whole = traceback.TracebackException.from_exception(error)
    pending = [whole]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not _is_machinery(frame.filename)]
        pending += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
    return "".join(whole.format()).rstrip()


def _is_machinery(filename: str) -> bool:
    is_import = filename.startswith("<frozen importlib")
    return is_import or filename.startswith(_OURS) or filename.endswith("importlib/__init__.py")
