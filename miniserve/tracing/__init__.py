"""OpenTelemetry spans for proxies and replicas. This needs the `tracing` extra.

This file decides whether tracing is on, and imports nothing of OpenTelemetry. If it is on:

    export.py   sets up the SDK: the sampler, and where spans go
    spans.py    makes the spans
"""

import importlib.util
import logging
import os
from typing import TYPE_CHECKING, Any, Protocol

from miniserve import _context
from miniserve.config import TracingConfig
from miniserve.exceptions import ConfigError

if TYPE_CHECKING:
    from miniserve.instance.settings import NodeSettings

_INSTALL_ADVICE = 'Install the `tracing` extra in a clone of miniserve: pip install ".[tracing]"'
_DESTINATION_VARIABLES = (
    "OTEL_TRACES_EXPORTER",
    "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT",
    "OTEL_EXPORTER_OTLP_ENDPOINT",
)

log = logging.getLogger("miniserve")


class ProcessTracer(Protocol):
    """What the process that has started tracing does with it."""

    def wrap_handlers(self, handlers: dict[int, Any]) -> None: ...

    def flush(self) -> None: ...


def has_destination_variable() -> bool:
    """True if the standard variables say where spans go."""
    if os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
        return False
    return any(os.environ.get(name) for name in _DESTINATION_VARIABLES)


def check_installed(config: TracingConfig | None) -> None:
    """Raise ConfigError if the config asks for tracing, and the extra is missing."""
    if config is not None and config.enabled and not _is_installed():
        raise ConfigError(f"tracing_config needs OpenTelemetry's SDK. {_INSTALL_ADVICE}")


def start(settings: "NodeSettings", process: str) -> ProcessTracer | None:
    """Begin to trace in this process, if that is asked for. Trouble is logged, and ends nothing.

    The variables may be meant for another program, so they must not keep a node from serving.
    """
    config = settings.tracing_config
    if config is None or "enabled" not in config.model_fields_set:
        is_on = has_destination_variable()
    else:
        is_on = config.enabled
    if not is_on or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    if not _is_installed():
        log.warning("No spans are recorded, as OpenTelemetry's SDK is missing. %s", _INSTALL_ADVICE)
        return None

    from miniserve.tracing import export, spans

    try:
        provider = export.create_provider(settings, process)
    except Exception as error:  # The exporter may be the user's.
        log.error("No spans are recorded, as their exporter cannot be set up: %r", error)
        return None
    tracer = spans.Tracer(provider)
    _context.tracer = tracer
    return tracer


def _is_installed() -> bool:
    return bool(
        importlib.util.find_spec("opentelemetry") and importlib.util.find_spec("opentelemetry.sdk")
    )
