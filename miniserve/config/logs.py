"""The options under `logging_config`."""

from typing import Literal

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.fields import option


class LoggingConfig(Options):
    """How replicas log."""

    place = "inside logging_config"
    unsupported = UNSUPPORTED["logging_config"]

    encoding: Literal["TEXT", "JSON"] = option(
        "TEXT", "Whether each log record is plain text or JSON."
    )
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"] | int = option(
        "INFO", "The lowest level that is written."
    )
    enable_access_log: bool = option(False, "Log a line for each call.")
    additional_log_standard_attrs: list[str] = option(
        [], "Further LogRecord attributes to include in JSON records."
    )
