"""Counters, gauges and histograms of your own, which appear beside miniserve's metrics."""

import logging
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from miniserve import _context

__all__ = ["Counter", "Gauge", "Histogram"]

_MAX_SERIES = 1000
_RESERVED = ("application", "deployment", "replica")

log = logging.getLogger("miniserve")


@dataclass
class _Family:
    shape: tuple[str, tuple[str, ...], tuple[float, ...]]
    collector: Any
    series: dict[tuple[str, ...], Any] = field(default_factory=dict)


# The values live here and not in the metric objects, which therefore can be pickled.
_families: dict[str, _Family] = {}
_lock = threading.Lock()
_has_news = False


class _Metric:
    _kind: str
    _boundaries: tuple[float, ...] = ()

    def __init__(
        self, name: str, description: str = "", tag_keys: tuple[str, ...] | None = None
    ) -> None:
        keys = () if tag_keys is None else tag_keys
        if not isinstance(keys, tuple) or not all(isinstance(key, str) for key in keys):
            raise TypeError(f"tag_keys should be a tuple of strings, got {tag_keys!r}.")
        for word in (name.replace(":", "_"), *keys):
            if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", word):
                raise ValueError(f"Metric {name!r}: {word!r} should be letters, digits and '_'.")
        if name.startswith("miniserve_") and name != "miniserve_batch_size":
            raise ValueError(f"Metric {name!r}: names that start with miniserve_ are taken.")
        for key in keys:
            if key in _RESERVED or keys.count(key) > 1:
                raise ValueError(f"Metric {name!r} already has the tag {key!r}. Leave it out.")
        self._name, self._description, self._keys = name, description, keys
        self._defaults: dict[str, str] = {}
        self._family()

    def set_default_tags(self, default_tags: Mapping[str, str]) -> Self:
        """Give tags the values that they have when a call names none."""
        self._defaults = self._checked(default_tags)
        return self

    def _checked(self, tags: Mapping[str, str]) -> dict[str, str]:
        for key, value in tags.items():
            if key not in self._keys:
                raise ValueError(f"Metric {self._name!r} has no tag {key!r}. Add it to tag_keys.")
            if not isinstance(value, str):
                raise TypeError(f"Metric {self._name!r}: {key!r} should be a str, got {value!r}.")
        return dict(tags)

    def _family(self) -> _Family:
        shape = (self._kind, self._keys, self._boundaries)
        # Prometheus takes the counters `x` and `x_total` for one.
        name = self._name.removesuffix("_total") if self._kind == "Counter" else self._name
        if name not in _families:
            import prometheus_client

            more = {"buckets": self._boundaries} if self._boundaries else {}
            make = getattr(prometheus_client, self._kind)
            collector = make(name, self._description, self._keys, registry=None, **more)
            _families.setdefault(name, _Family(shape, collector))
            _announce()
        if _families[name].shape != shape:
            raise ValueError(f"Metric {name!r} exists with another type, tag_keys or boundaries.")
        return _families[name]

    def _series(self, tags: Mapping[str, str] | None) -> Any:
        family = self._family()
        if not self._keys and not tags:
            return family.collector
        route = {"route": _context.request.get().route} if _context.replica else {}
        given = route | self._defaults | self._checked(tags or {})
        if missing := [key for key in self._keys if key not in given]:
            raise ValueError(f"Metric {self._name!r} needs a value for the tag {missing[0]!r}.")
        # Values often come from clients: long ones are cut, and lone surrogates cannot be sent.
        values = tuple(given[key][:200].encode(errors="replace").decode() for key in self._keys)
        with _lock:
            if values not in family.series and len(family.series) >= _MAX_SERIES:
                values = ("_other",) * len(values)
                if values not in family.series:
                    text = "Metric %r has %d sets of tag values. Further ones count as '_other'."
                    log.warning(text, self._name, _MAX_SERIES)
            if values not in family.series:
                family.series[values] = family.collector.labels(*values)
            return family.series[values]


class Counter(_Metric):
    """A total that only rises."""

    _kind = "Counter"

    def inc(self, value: float = 1.0, tags: Mapping[str, str] | None = None) -> None:
        if not value > 0:
            raise ValueError(f"Counter {self._name!r} rises by more than 0, got {value!r}.")
        self._series(tags).inc(float(value))
        _announce()


class Gauge(_Metric):
    """A value that rises and falls."""

    _kind = "Gauge"

    def set(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        self._series(tags).set(value)
        _announce()


class Histogram(_Metric):
    """Counts of values, in buckets that end at the `boundaries`."""

    _kind = "Histogram"

    def __init__(
        self,
        name: str,
        description: str = "",
        boundaries: Sequence[float] | None = None,
        tag_keys: tuple[str, ...] | None = None,
    ) -> None:
        self._boundaries = tuple(sorted(set(map(float, () if boundaries is None else boundaries))))
        if not self._boundaries or not all(boundary > 0 for boundary in self._boundaries):
            raise ValueError(f"Histogram {name!r} needs boundaries above 0, got {boundaries!r}.")
        super().__init__(name, description, tag_keys)

    def observe(self, value: float, tags: Mapping[str, str] | None = None) -> None:
        self._series(tags).observe(float(value))
        _announce()


def _announce() -> None:
    """After a change, so that the snapshot that it asks for cannot miss it."""
    global _has_news
    if not _has_news and _context.announce_metrics:
        _has_news = True
        _context.announce_metrics()


def snapshot() -> list[dict[str, Any]]:
    """This process's metrics as plain values. In a replica, the samples name it."""
    global _has_news
    _has_news, own = False, {}
    if replica := _context.replica:
        own = dict(
            zip(_RESERVED, (replica.app_name, replica.deployment, replica.replica_tag), strict=True)
        )
    return [
        {
            "name": metric.name,
            "type": metric.type,
            "help": metric.documentation,
            "samples": [
                [sample.name, sample.labels | own, sample.value]
                for sample in metric.samples
                if sample.name != f"{metric.name}_created"
            ],
        }
        for family in [*_families.values()]
        for metric in family.collector.collect()
    ]
