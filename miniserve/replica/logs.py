"""The format of a replica's log records. They go to stderr, where the worker captures them."""

import json
import logging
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


def configure(config: LoggingConfig | None, *, include_root: bool) -> None:
    """Apply a logging config to miniserve's loggers.

    With `include_root` it also applies to the root logger, unless the user's code has set that up.
    Pass False until the user's code has had the chance to do so.
    """
    _formatter.config = config or LoggingConfig()
    loggers = [logging.getLogger(name) for name in _LOGGER_NAMES]
    if include_root and logging.root.handlers in ([], [_handler]):
        loggers.append(logging.root)
    for logger in loggers:
        logger.handlers = [_handler]
        logger.propagate = False
        logger.setLevel(_formatter.config.log_level)


def logs_calls() -> bool:
    """Whether the replica writes a line to its log for each call."""
    return _formatter.config.enable_access_log
