"""The format of a replica's log records. They go to stderr, where the worker captures them."""

import json
import logging
import sys
from datetime import UTC, datetime

from miniserve import _context
from miniserve.config import LoggingConfig

# Code that was written for Ray Serve logs to the second of these.
_LOGGER_NAMES = ("miniserve", "ray.serve")
# Any other attribute of a record came from `extra=`.
_STANDARD_ATTRIBUTES = vars(logging.makeLogRecord({})).keys()


class _Formatter(logging.Formatter):
    """Formats a record as text or as JSON, with the id of the request that is being served."""

    config = LoggingConfig()

    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        if self.config.encoding == "TEXT":
            return self._as_text(record, message)
        return self._as_json(record, message)

    def _as_text(self, record: logging.LogRecord, message: str) -> str:
        parts = (record.levelname, _context.request.get().request_id, message)
        text = " ".join(part for part in parts if part)
        # Further lines are indented, so that text from a request cannot pose as a record.
        return text.replace("\n", "\n  ")

    def _as_json(self, record: logging.LogRecord, message: str) -> str:
        request = _context.request.get()
        replica = _context.get_replica_context()
        fields: dict[str, object] = {
            "asctime": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "levelname": record.levelname,
            "application": replica.app_name,
            "deployment": replica.deployment,
            "replica": replica.replica_tag,
            "request_id": request.request_id,
            "route": request.route_prefix,
            "message": message,
        }
        extra_names = sorted(vars(record).keys() - _STANDARD_ATTRIBUTES)
        for name in (*self.config.additional_log_standard_attrs, *extra_names):
            fields.setdefault(name, getattr(record, name, None))
        return json.dumps(fields, default=str, skipkeys=True)


_formatter = _Formatter()
_handler = logging.StreamHandler()
_handler.setFormatter(_formatter)


class _OwnLevel(int):
    """A level that was set here. Any other level of the root logger is the user's choice."""


class _EnabledLogger(logging.Logger):
    """`dictConfig` and `fileConfig` disable every existing logger, which would hide tracebacks."""

    @property
    def disabled(self) -> bool:
        return False

    @disabled.setter
    def disabled(self, value: bool) -> None:
        pass


def configure_for_start_up(config: LoggingConfig | None) -> None:
    """Log the records of the import and the constructor, and leave the root logger to the user.

    The root logger gets no handler yet, since `logging.basicConfig` would then do nothing.
    """
    configure_own_loggers(config)
    logging.lastResort = _handler
    logging.root.setLevel(_own_level())


def configure(config: LoggingConfig | None) -> None:
    """Apply a logging config, also to what the user's code has left unset of the root logger."""
    configure_own_loggers(config)
    root = logging.root
    has_own_level = isinstance(root.level, _OwnLevel)
    if root.handlers in ([], [_handler]) or (has_own_level and _is_default_config(root.handlers)):
        root.handlers = [_handler]
        if has_own_level:
            root.setLevel(_own_level())
    elif has_own_level:
        root.setLevel(logging.WARNING)  # Python's default.


def configure_own_loggers(config: LoggingConfig | None) -> None:
    _formatter.config = config or LoggingConfig()
    for logger in map(logging.getLogger, _LOGGER_NAMES):
        logger.__class__ = _EnabledLogger
        logger.handlers = [_handler]
        logger.propagate = False
        logger.setLevel(_formatter.config.log_level)


def _own_level() -> _OwnLevel:
    return _OwnLevel(logging.getLogger("miniserve").level)


def _is_default_config(handlers: list[logging.Handler]) -> bool:
    """True for the result of `basicConfig()`, which a mere `logging.info(...)` also calls."""
    handler, *others = handlers
    if others or type(handler) is not logging.StreamHandler or handler.stream is not sys.stderr:
        return False
    return handler.formatter is not None and handler.formatter._fmt == logging.BASIC_FORMAT


def logs_calls() -> bool:
    """Whether the replica writes a line to its log for each call."""
    return _formatter.config.enable_access_log
