"""How a replica's log lines look. They go to stderr, where the worker collects them."""

import json
import logging
from datetime import UTC, datetime

from miniserve import _context
from miniserve.config import LoggingConfig

# Code that was written for Ray Serve logs to the second of these.
_LOGGERS = ("miniserve", "ray.serve")
# Any other attribute of a record came from `extra=`.
_STANDARD = vars(logging.makeLogRecord({})).keys()


class _Formatter(logging.Formatter):
    config = LoggingConfig()

    def format(self, record: logging.LogRecord) -> str:
        request, text = _context.request.get(), super().format(record)
        if self.config.encoding == "TEXT":
            # Further lines are indented, so that text from a request cannot pose as a record.
            line = " ".join(filter(None, [record.levelname, request.request_id, text]))
            return line.replace("\n", "\n  ")
        replica = _context.get_replica_context()
        fields = {
            "asctime": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "levelname": record.levelname,
            "application": replica.app_name,
            "deployment": replica.deployment,
            "replica": replica.replica_tag,
            "request_id": request.request_id,
            "route": request.route,
            "message": text,
        }
        keys = [
            *self.config.additional_log_standard_attrs,
            *sorted(vars(record).keys() - _STANDARD),
        ]
        more = {key: getattr(record, key, None) for key in keys if key not in fields}
        return json.dumps(fields | more, default=str, skipkeys=True)


_formatter = _Formatter()
_handler = logging.StreamHandler()
_handler.setFormatter(_formatter)


def configure(config: LoggingConfig | None, *, root_too: bool) -> None:
    """The root logger is taken only once the user's code has had its chance to set it up."""
    _formatter.config = config or LoggingConfig()
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    if root_too and logging.root.handlers in ([], [_handler]):
        loggers.append(logging.root)
    for logger in loggers:
        logger.handlers, logger.propagate = [_handler], False
        logger.setLevel(_formatter.config.log_level)


def logs_calls() -> bool:
    return _formatter.config.enable_access_log
