"""The options under `logging_config`."""

from typing import Any, Literal

from pydantic import field_validator

from miniserve._unsupported import UNSUPPORTED
from miniserve.config.base import Options
from miniserve.config.fields import option

# The other names that the `logging` module has for levels.
_LEVEL_ALIASES = {"NOTSET": 0, "WARN": "WARNING", "FATAL": "CRITICAL"}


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

    @field_validator("log_level", mode="before")
    @classmethod
    def _translate_alias(cls, value: Any) -> Any:
        if isinstance(value, str):
            return _LEVEL_ALIASES.get(value, value)
        return value
