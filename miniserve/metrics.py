"""Counters, gauges and histograms of your own, which appear at /metrics beside miniserve's.

    hits = metrics.Counter("cache_hits", "Answers from the cache.", tag_keys=("model",))
    hits.inc(tags={"model": "small"})

A replica reports a change within a second, and adds the tags `application`, `deployment` and
`replica`. Metrics can be recorded from any thread.
"""

import logging
import math
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from miniserve import _context

__all__ = ["Counter", "Gauge", "Histogram"]

# Tag values often come from clients, so both their number and their length are bounded.
_MAX_SERIES = 1000
_MAX_TAG_LENGTH = 200
_OVERFLOW_TAG = "_other"
_RESERVED_TAGS = ("application", "deployment", "replica")
_IDENTIFIER = r"[a-zA-Z_][a-zA-Z0-9_]*"

log = logging.getLogger("miniserve")


@dataclass
class _Family:
    """The values of one metric name in this process. Metric objects with that name share them."""

    definition: tuple[str, tuple[str, ...], tuple[float, ...]]
    """The kind, the tag keys and the boundaries, on which all those objects must agree."""
    collector: Any
    """The metric object of prometheus_client."""
    series: dict[tuple[str, ...], Any] = field(default_factory=dict)
    """The collector's child for each tuple of tag values."""


# The values live here and not in the metric objects, which therefore can be pickled.
_families: dict[str, _Family] = {}
_series_lock = threading.Lock()
_is_report_pending = False
"""True from a change until the next `snapshot`, so that many changes ask for one report."""


# Stored pickles hold instances of the subclasses: keep the names of their attributes.
class _Metric:
    """The name and the tags of a metric. Its values are in `_families`."""

    _kind: str
    """The name of the class in prometheus_client."""
    _boundaries: tuple[float, ...] = ()

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        """Declare a metric. Each recorded value needs a tag for every one of `tag_keys`.

        Inside a replica, a tag key `route` defaults to the route prefix of the request.

        Raises ValueError if a name is invalid or reserved, or if this process has a metric of the
        same name with another type, other tag keys or other boundaries.
        """
        if tag_keys is None:
            tag_keys = ()
        _validate_names(name, tag_keys)
        self._name = name
        self._description = str(description or "").encode(errors="replace").decode()
        self._keys = tag_keys
        self._defaults: dict[str, str] = {}
        self._get_family()  # Reports a clash here, and not at the first use.

    def set_default_tags(self, default_tags: Mapping[str, str]) -> Self:
        """Set the values of the tags that a call leaves out. Returns this metric."""
        self._validate_tags(default_tags)
        self._defaults = dict(default_tags)
        return self

    def _validate_tags(self, tags: Mapping[str, str]) -> None:
        for key, value in tags.items():
            if key not in self._keys:
                raise ValueError(f"Metric {self._name!r} has no tag {key!r}. Add it to tag_keys.")
            if not isinstance(value, str):
                raise TypeError(f"Metric {self._name!r}: {key!r} should be a str, got {value!r}.")

    def _get_family(self) -> _Family:
        """Return this metric's family. An unpickled metric creates it at its first use."""
        name = self._name
        if self._kind == "Counter":
            name = name.removesuffix("_total")  # To Prometheus, `x` and `x_total` are one counter.
        definition = (self._kind, self._keys, self._boundaries)
        if name not in _families:
            # `setdefault`, in case another thread has just created the family.
            _families.setdefault(name, _Family(definition, self._make_collector(name)))
            _request_report()
        family = _families[name]
        if family.definition != definition:
            raise ValueError(f"Metric {name!r} exists with another type, tag_keys or boundaries.")
        return family

    def _make_collector(self, name: str) -> Any:
        import prometheus_client  # Only a process that has a metric pays for this import.

        options: dict[str, Any] = {"registry": None}
        if self._boundaries:
            options["buckets"] = self._boundaries
        collector_class = getattr(prometheus_client, self._kind)
        return collector_class(name, self._description, self._keys, **options)

    def _get_series(self, tags: Mapping[str, str] | None) -> Any:
        """Return the prometheus_client object that records the values for these tags."""
        family = self._get_family()
        if not self._keys and not tags:
            return family.collector
        values = self._tag_values(tags)
        with _series_lock:
            if values not in family.series and len(family.series) >= _MAX_SERIES:
                values = (_OVERFLOW_TAG,) * len(values)
                if values not in family.series:
                    message = "Metric %r has %d sets of tag values. Further ones count as %r."
                    log.warning(message, self._name, _MAX_SERIES, _OVERFLOW_TAG)
            if values not in family.series:
                family.series[values] = family.collector.labels(*values)
            return family.series[values]

    def _tag_values(self, tags: Mapping[str, str] | None) -> tuple[str, ...]:
        """Return a value for each tag key, from `tags` or else from the defaults."""
        all_tags = {}
        if _context.replica is not None:
            all_tags["route"] = _context.request.get().route_prefix
        all_tags.update(self._defaults)
        if tags:
            self._validate_tags(tags)
            all_tags.update(tags)

        values = []
        for key in self._keys:
            if key not in all_tags:
                raise ValueError(f"Metric {self._name!r} needs a value for the tag {key!r}.")
            value = all_tags[key][:_MAX_TAG_LENGTH]
            # This replaces lone surrogates, which cannot be sent as UTF-8.
            values.append(value.encode(errors="replace").decode())
        return tuple(values)


class Counter(_Metric):
    """A total that only rises.

    For example, `Counter("tokens", "Tokens generated.").inc(12)`.
    """

    _kind = "Counter"

    def inc(self, value: float = 1.0, tags: Mapping[str, str] | None = None) -> None:
        """Add to the total. Raises ValueError unless `value` is above 0 and each tag is known."""
        if not value > 0:  # Also refuses NaN.
            raise ValueError(f"Counter {self._name!r} rises by more than 0, got {value!r}.")
        self._get_series(tags).inc(float(value))
        _request_report()


class Gauge(_Metric):
    """A value that rises and falls. It disappears when its replica exits.

    For example, `Gauge("cache_entries", "Entries in the cache.").set(len(cache))`.
    """

    _kind = "Gauge"

    def set(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        """Replace the value. Raises ValueError if a tag is unknown or missing."""
        self._get_series(tags).set(value)
        _request_report()


class Histogram(_Metric):
    """Counts of values, in buckets whose upper limits are the `boundaries`.

    For example, `Histogram("load_seconds", boundaries=[0.1, 1, 10]).observe(0.4)`.
    """

    _kind = "Histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        """Declare a histogram. The arguments are those of `Counter`, and `boundaries`.

        Raises ValueError unless there is at least one boundary, and all are above 0.
        """
        unique_boundaries = set() if boundaries is None else set(map(float, boundaries))
        self._boundaries = tuple(sorted(unique_boundaries))
        if not self._boundaries or not all(boundary > 0 for boundary in self._boundaries):
            raise ValueError(f"Histogram {name!r} needs boundaries above 0, got {boundaries!r}.")
        super().__init__(name, description, tag_keys)

    def observe(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        """Count one value. Raises ValueError if a tag is unknown or missing."""
        self._get_series(tags).observe(float(value))
        _request_report()


def _validate_names(name: str, tag_keys: tuple[str, ...]) -> None:
    if not isinstance(tag_keys, tuple) or not all(isinstance(key, str) for key in tag_keys):
        raise TypeError(f"tag_keys should be a tuple of strings, got {tag_keys!r}.")
    # Prometheus allows colons in a metric's name, but not in a tag key.
    for word in (name.replace(":", "_"), *tag_keys):
        if not re.fullmatch(_IDENTIFIER, word):
            raise ValueError(f"Metric {name!r}: {word!r} should be letters, digits and '_'.")
    # `@serve.batch` records its own histogram through this module.
    if name.startswith("miniserve_") and name != "miniserve_batch_size":
        raise ValueError(f"Metric {name!r}: names that start with miniserve_ are taken.")
    for key in tag_keys:
        if key in _RESERVED_TAGS or tag_keys.count(key) > 1:
            raise ValueError(f"Metric {name!r} already has the tag {key!r}. Leave it out.")


def _request_report() -> None:
    """Ask the replica to send a snapshot. Call it after a change, so that the snapshot has it."""
    global _is_report_pending
    if not _is_report_pending and _context.announce_metrics is not None:
        _is_report_pending = True
        _context.announce_metrics()


def snapshot() -> list[dict[str, Any]]:
    """Return this process's metrics as plain values. Not public: a replica sends these."""
    global _is_report_pending
    _is_report_pending = False  # First, so that a change during the loop asks for another report.
    replica_tags = _replica_tags()
    metrics = []
    for family in list(_families.values()):  # A copy, since another thread may add a family.
        for metric in family.collector.collect():
            samples = [
                [sample.name, sample.labels | replica_tags, _as_json(sample.value)]
                for sample in metric.samples
                if sample.name != f"{metric.name}_created"
            ]
            metrics.append(
                {
                    "name": metric.name,
                    "type": metric.type,
                    "help": metric.documentation,
                    "samples": samples,
                }
            )
    return metrics


def _as_json(value: float) -> float | str:
    """JSON has no NaN or infinity, so those are sent as text."""
    if math.isfinite(value):
        return value
    return str(value)


def _replica_tags() -> dict[str, str]:
    replica = _context.replica
    if replica is None:
        return {}
    return {
        "application": replica.app_name,
        "deployment": replica.deployment,
        "replica": replica.replica_tag,
    }
