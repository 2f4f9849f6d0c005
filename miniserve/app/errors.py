"""Sends an exception from a replica to the caller of a handle.

The replica calls `pack_error`, and the caller raises what `unpack_error` returns. That is an
instance of a subclass of the original class. So the caller's `except KeyError` still matches, while
`str(error)` has the remote traceback and `error.cause` is the original exception.
"""

import contextlib
import pickle
from typing import Any

from miniserve.app import pickling
from miniserve.app.tracebacks import user_traceback
from miniserve.exceptions import MiniserveError

# Built-in exceptions, such as OSError and ImportError, keep these outside their `__dict__`.
_BUILT_IN_ATTRIBUTES = ("errno", "strerror", "filename", "name")


def pack_error(error: BaseException, origin: str) -> tuple[str, bytes | None]:
    """Return the text that the caller will see, and the pickled exception if it can be pickled.

    `origin` names the replica. An error that passes through several gains a traceback from each.
    """
    original = error.cause if isinstance(error, _Remote) else error
    try:
        text = str(original)
    except Exception:
        text = type(original).__name__
    if type(error) is not MiniserveError:
        text += f"\n\nIn {origin}:\n{user_traceback(error)}"
    return text, _pickle_error(original)


def _pickle_error(error: BaseException) -> bytes | None:
    """Return the most complete pickle that loads as an exception with the same text, or None."""
    if not isinstance(error, Exception):
        return None  # SystemExit and the like would end the caller.
    candidates = (
        error,
        # Loading a plain pickle calls the constructor with `args`, which many do not accept.
        _WithoutConstructor(error, attributes=vars(error)),
        # An attribute may be impossible to pickle.
        _WithoutConstructor(error, attributes={}),
    )
    for candidate in candidates:
        with contextlib.suppress(Exception):
            data = pickling.dumps(candidate)
            if str(pickle.loads(data)) == str(error):
                return data
    return None


# Pickles name this function, and released peers load them: keep its module, name and parameters.
def unpack_error(text: str, data: bytes | bytearray | None) -> Exception:
    """Return the exception for the caller to raise: a MiniserveError if `data` does not load."""
    if data is None:
        return MiniserveError(text)
    try:
        cause: Exception = pickle.loads(data)
    except Exception:
        return MiniserveError(text)

    try:
        subclass = _remote_subclass(type(cause))
        error = subclass.__new__(subclass)
    except TypeError:  # The class is final, or cannot be made without arguments.
        cause.add_note(text)
        vars(cause).setdefault("cause", cause)
        return cause

    vars(error).update(vars(cause), cause=cause, _text=text)
    error.args = (cause,)
    for name in _BUILT_IN_ATTRIBUTES:
        with contextlib.suppress(AttributeError):
            setattr(error, name, getattr(cause, name))
    return error


class _Remote:
    """The mixin of an exception that was raised in another process."""

    cause: Exception
    _text: str

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack_error, (self._text, _pickle_error(self.cause))


_remote_subclasses: dict[type[Exception], type[Exception]] = {}


def _remote_subclass(base: type[Exception]) -> type[Exception]:
    """Return a subclass of `base` and `_Remote` that has the name of `base`."""
    if base not in _remote_subclasses:
        # `base` comes first in the method resolution order, so inheriting these is not enough.
        members = {
            "__module__": base.__module__,
            "__str__": _Remote.__str__,
            "__reduce__": _Remote.__reduce__,
        }
        _remote_subclasses[base] = type(base.__name__, (base, _Remote), members)
    return _remote_subclasses[base]


class _WithoutConstructor:
    """Pickles an exception so that loading it does not call its constructor."""

    def __init__(self, error: BaseException, attributes: dict[str, Any]) -> None:
        self._error = error
        self._attributes = attributes

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self._error), self._error.args, self._attributes)


# Pickles name this function, and released peers load them: keep its module, name and parameters.
def _rebuild(cls: type[Exception], args: tuple[Any, ...], attributes: dict[str, Any]) -> Exception:
    error = cls.__new__(cls)
    error.args = args
    vars(error).update(attributes)
    return error
