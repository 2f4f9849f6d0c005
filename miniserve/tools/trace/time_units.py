"""The unit of a trace's numeric timestamps, and signs that it is not seconds."""

from collections.abc import Sequence

from miniserve.exceptions import ConfigError

_PER_SECOND = {
    "s": 1,
    "ms": 1e3,
    "us": 1e6,
    "ns": 1e9,
    "min": 1 / 60,
    "h": 1 / 3600,
    "d": 1 / 86400,
}

_MIN_REQUESTS_TO_JUDGE = 5
# The years 2000 to 2100, in seconds since 1970 and in a spreadsheet's days since 1900.
_EPOCH_SECONDS = (946_684_800, 4_102_444_800)
_SPREADSHEET_DAYS = (36_526, 73_051)
# Traffic worth simulating has a request at least hourly, and usually one every few seconds.
_MAX_GAP_IN_DAYS = 1 / 24
_MIN_GAP_IN_MILLISECONDS = 10
_MIN_SPAN_IN_MILLISECONDS = 20_000


def units_per_second(unit: str) -> float:
    if unit not in _PER_SECOND:
        raise ConfigError(f"--time-unit should be one of {', '.join(_PER_SECOND)}, got {unit!r}.")
    return _PER_SECOND[unit]


def suspect_unit(first: float, offsets: Sequence[float]) -> str | None:
    """A warning about timestamps that were read as seconds. `offsets` count from `first`."""
    span = max(offsets)
    if len(offsets) < _MIN_REQUESTS_TO_JUDGE or _EPOCH_SECONDS[0] <= first <= _EPOCH_SECONDS[1]:
        return None
    mean_gap = span / (len(offsets) - 1)
    if _SPREADSHEET_DAYS[0] <= first <= _SPREADSHEET_DAYS[1] and 0 < mean_gap < _MAX_GAP_IN_DAYS:
        name, unit = "a spreadsheet's day numbers", "d"
    elif mean_gap >= _MIN_GAP_IN_MILLISECONDS and span >= _MIN_SPAN_IN_MILLISECONDS:
        name, unit = "milliseconds", "ms"
    else:
        return None
    return (
        f"the timestamps look like {name}, but were read as seconds, so they span {span:,.6g} s. "
        f"Give --time-unit {unit}, or --time-unit s if that is right."
    )
