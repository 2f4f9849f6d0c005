"""The options under `tracing_config`."""

from miniserve.config.base import Options
from miniserve.config.fields import Float, option


class TracingConfig(Options):
    """Whether proxies and replicas record OpenTelemetry spans. It needs the `tracing` extra."""

    place = "inside tracing_config"

    enabled: bool = option(False, "Record spans. The OTEL_* variables can also turn this on.")
    exporter_import_path: str | None = option(
        None, "A function without parameters that returns a list of span processors."
    )
    sampling_ratio: Float = option(
        0.01, "The share of requests to trace. A parent span's decision wins.", ge=0, le=1
    )
