"""Setting up OpenTelemetry's SDK from `tracing_config` and the standard variables."""

import contextlib
import logging
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import entry_points
from logging.handlers import RotatingFileHandler
from pathlib import Path
from urllib.parse import quote

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio, Sampler

from miniserve.config import TracingConfig
from miniserve.exceptions import ConfigError
from miniserve.instance import home
from miniserve.instance.settings import NodeSettings
from miniserve.tracing import has_destination_variable

_EXPORTER_BY_PROTOCOL = {"http/protobuf": "otlp_proto_http", "grpc": "otlp_proto_grpc"}
_ROTATE_BYTES = 10 * 2**20
_KEPT_FILES = 200


def create_provider(settings: NodeSettings, process: str) -> TracerProvider:
    """It also becomes the global provider, unless the user's code has set one."""
    config = settings.tracing_config or TracingConfig()
    processors = _create_processors(config, settings, process)
    defaults = {"service.name": "miniserve", "service.instance.id": process}
    resource = Resource.create({"miniserve.node": settings.node_id})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource(defaults))
    # Its own shutdown would wait for a collector that is down.
    provider = TracerProvider(_choose_sampler(config), resource, shutdown_on_exit=False)
    for processor in processors:
        provider.add_span_processor(processor)
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        trace.set_tracer_provider(provider)
    return provider


def _choose_sampler(config: TracingConfig) -> Sampler | None:
    """With None, the SDK follows OTEL_TRACES_SAMPLER, and by default samples every request."""
    uses_default_ratio = config.enabled and "OTEL_TRACES_SAMPLER" not in os.environ
    if uses_default_ratio or "sampling_ratio" in config.model_fields_set:
        return ParentBasedTraceIdRatio(config.sampling_ratio)
    return None


def _create_processors(
    config: TracingConfig, settings: NodeSettings, process: str
) -> list[SpanProcessor]:
    if config.exporter_import_path:
        sys.path += [folder for folder in settings.config_folders if folder not in sys.path]
        processors = pkgutil.resolve_name(config.exporter_import_path)()
        if not isinstance(processors, list):
            raise ConfigError(f"{config.exporter_import_path} should return a list.")
        return processors
    if has_destination_variable():
        names = os.environ.get("OTEL_TRACES_EXPORTER") or "otlp"
        return [BatchSpanProcessor(_load_exporter(name.strip())) for name in names.split(",")]
    folder = Path(settings.state_folder, home.LOGS_FOLDER, "spans")
    return [
        BatchSpanProcessor(_FileExporter(folder / f"{quote(process, safe='')}-{os.getpid()}.json"))
    ]


def _load_exporter(name: str) -> SpanExporter:
    if name == "otlp":
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or protocol
        name = _EXPORTER_BY_PROTOCOL.get(protocol, protocol)
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry_point.load()()
        return exporter
    raise ConfigError(f"no OpenTelemetry exporter named {name!r} is installed.")


class _FileExporter(SpanExporter):
    """Writes a line of JSON for each span."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove_old_files(path.parent)
        self._file = RotatingFileHandler(path, maxBytes=_ROTATE_BYTES, backupCount=1, delay=True)

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        lines = "\n".join(span.to_json(indent=None) for span in spans)
        self._file.emit(logging.makeLogRecord({"msg": lines}))
        return SpanExportResult.SUCCESS


def _remove_old_files(folder: Path) -> None:
    with contextlib.suppress(FileNotFoundError):  # Another process is doing the same.
        for file in sorted(folder.iterdir(), key=os.path.getmtime)[:-_KEPT_FILES]:
            file.unlink()
