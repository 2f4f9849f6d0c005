"""The limits that a load test must meet."""

from typing import Any, NamedTuple


class Thresholds(NamedTuple):
    """Each field is named after its flag, and is None if that was not given."""

    max_p50: float | None = None
    max_p95: float | None = None
    max_p99: float | None = None
    max_ttfb_p99: float | None = None
    max_error_rate: float | None = None
    min_rps: float | None = None

    def failures(self, summary: dict[str, Any]) -> list[str]:
        """A sentence for each reason why the run with this summary counts as failed."""
        commonest_error = next(iter(summary["errors_by_kind"]), None)
        if summary["requests"] and not summary["statuses"]:
            advice = "Check the URL, and that the server runs."
            return [f"No request was answered ({commonest_error}). {advice}"]

        figures = {
            "max_p50": summary["latency_s"]["p50"],
            "max_p95": summary["latency_s"]["p95"],
            "max_p99": summary["latency_s"]["p99"],
            "max_ttfb_p99": summary["ttfb_s"]["p99"],
            "max_error_rate": summary["error_rate"],
            "min_rps": summary["rps"],
        }
        has_only_errors = 0 < summary["requests"] == summary["errors"]
        failures = []
        for name, limit in self._asdict().items():
            if limit is None:
                continue
            flag = f"--{name.replace('_', '-')} {limit:g}"
            measured = figures[name]
            if has_only_errors and name != "max_error_rate":
                failures.append(f"{flag} was missed: no request succeeded ({commonest_error}).")
            elif summary["interrupted"] or measured is None:
                failures.append(f"{flag} cannot be checked on an unfinished run.")
            elif not _is_within(name, measured, limit):
                failures.append(f"{flag} was missed: the run gave {measured:g}.")
        return failures


def _is_within(name: str, measured: float, limit: float) -> bool:
    if name.startswith("min_"):
        return measured >= limit
    return measured <= limit
