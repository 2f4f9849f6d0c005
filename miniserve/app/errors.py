"""A user's exception on its way to a log, or to the caller in another process."""

import contextlib
import pickle
from typing import Any

from miniserve.app import pickling
from miniserve.app.tracebacks import user_traceback
from miniserve.exceptions import MiniserveError


def pack_error(error: BaseException, origin: str) -> tuple[str, bytes | None]:
    """The text that the caller will see, and the exception itself if it survives pickling."""
    original = error.cause if isinstance(error, _Remote) else error
    try:
        text = str(original)
    except Exception:
        text = type(original).__name__
    if type(error) is not MiniserveError:
        text += f"\n\nIn {origin}:\n{user_traceback(error)}"
    # Plain pickling calls the constructor with `args`, which many constructors do not accept.
    for form in (original, _Bare(original, vars(original)), _Bare(original, {})):
        with contextlib.suppress(Exception):
            data = pickling.dumps(form)
            if isinstance(original, Exception) and str(pickle.loads(data)) == str(original):
                return text, data
    return text, None


def unpack_error(text: str, data: bytes | bytearray | None) -> Exception:
    """An instance of a subclass of the user's class, whose text has the remote traceback."""
    try:
        cause: Exception = pickle.loads(data or b"")
    except Exception:
        return MiniserveError(text)
    try:
        error: Any = _subclass(type(cause)).__new__(_subclass(type(cause)))
    except TypeError:  # The class is final, or cannot be made without arguments.
        cause.add_note(text)
        vars(cause).setdefault("cause", cause)
        return cause
    vars(error).update(vars(cause), cause=cause, _text=text)
    error.args = (cause,)
    for field in ("errno", "strerror", "filename", "name"):  # Kept outside __dict__.
        with contextlib.suppress(AttributeError):
            setattr(error, field, getattr(cause, field))
    assert isinstance(error, Exception)
    return error


class _Remote:
    cause: Exception
    _text: str

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_error, (self._text, pack_error(self.cause, "")[1])


_subclasses: dict[type, type] = {}


def _subclass(kind: type) -> Any:
    if kind not in _subclasses:
        members = {"__module__": kind.__module__}
        members |= {name: vars(_Remote)[name] for name in ("__str__", "__reduce__")}
        _subclasses[kind] = type(kind.__name__, (kind, _Remote), members)
    return _subclasses[kind]


class _Bare:
    """Pickles an exception so that it is rebuilt without its constructor."""

    def __init__(self, error: BaseException, state: dict[str, Any]) -> None:
        self._parts = type(error), error.args, state

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(kind: type[Exception], args: tuple[Any, ...], state: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(state)
    return error
