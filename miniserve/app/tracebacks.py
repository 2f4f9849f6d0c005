"""Formats a user's exception for a person to read, in a log or in an error message."""

import os
import re
import sysconfig
import traceback
from typing import NamedTuple

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")

_MAX_TITLE_CHARACTERS = 200
_MAX_LINE_CHARACTERS = 500
_MAX_LINES_WITHOUT_FRAME = 20
_MAX_CHARACTERS = 12_000
_FRAME_LINE = re.compile(r'[ |]*File "')


class ErrorIdentity(NamedTuple):
    type: str
    place: str
    """The innermost line of the user's own code, or else of any code."""
    title: str
    """The type, and the start of the message."""


def identify(error: BaseException) -> ErrorIdentity:
    """An exception group is identified by its first member, and a callee's error by its cause."""
    frames = list(traceback.walk_tb(error.__traceback__))
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
        frames += traceback.walk_tb(error.__traceback__)
    outside = [(frame, line) for frame, line in frames if not is_internal(frame.f_code.co_filename)]
    own = [(frame, line) for frame, line in outside if not _is_library(frame.f_code.co_filename)]
    place = ""
    for frame, line in (own or outside)[-1:]:
        place = f"{os.path.basename(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name}"

    cause = vars(error).get("cause")
    if isinstance(cause, BaseException):
        error = cause
    name = type(error).__qualname__
    try:
        message = str(error)[:_MAX_TITLE_CHARACTERS].strip().partition("\n")[0]
    except Exception:  # The class's own `__str__` has raised.
        message = ""
    return ErrorIdentity(name, place, f"{name}: {message}" if message else name)


def shorten(formatted: str) -> str:
    """Cut a traceback's long messages, so that its types and frames fit into a report."""
    lines = []
    lines_without_frame = 0
    for line in formatted.split("\n"):
        lines_without_frame += 1
        if _FRAME_LINE.match(line):
            lines_without_frame = 0
        if lines_without_frame < _MAX_LINES_WITHOUT_FRAME:
            lines.append(_without_middle(line, _MAX_LINE_CHARACTERS))
        elif lines_without_frame == _MAX_LINES_WITHOUT_FRAME:
            lines.append("[The log has the rest of this message.]")
    return _without_middle("\n".join(lines), _MAX_CHARACTERS)


def _without_middle(text: str, limit: int) -> str:
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit:,} more characters] {text[-limit // 2 :]}"


def user_traceback(error: BaseException) -> str:
    """Format the traceback without the frames of miniserve and of the import system."""
    summary = traceback.TracebackException.from_exception(error)
    pending = [summary]
    while pending:
        part = pending.pop()
        part.stack[:] = [frame for frame in part.stack if not is_internal(frame.filename)]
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
    return any(not is_internal(frame.filename) for frame in frames)


def is_internal(filename: str) -> bool:
    if filename.startswith(_PACKAGE_FOLDER):
        return True
    return filename.startswith("<frozen importlib") or filename.endswith("importlib/__init__.py")


def _is_library(filename: str) -> bool:
    is_installed = "site-packages" in filename or "dist-packages" in filename
    return is_installed or filename.startswith(_STANDARD_LIBRARY)
