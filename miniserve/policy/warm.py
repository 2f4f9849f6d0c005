"""When a template is worth its memory, and which start-up time applies with and without one."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

MIN_SAVED_S = 0.5
"""Libraries that import faster than this get no lasting template, so a small app pays nothing."""
MIN_EXTRA_SAVED_S = 0.2
"""A template is forked to make a longer one only if that saves this much more."""

# A template that has just become ready or been forked probably has more starts waiting.
_FORK_GRACE_S = 0.5
# A template that saves too little still serves the launch that it was made for.
_CHEAP_KEEP_S = 3.0
# Until the controller has said how long. The build may have failed, and may soon be repeated.
_UNCLAIMED_KEEP_S = 120.0
# With less memory free, the templates that no replica uses are dropped, one at each check.
_MIN_FREE_SHARE = 0.1

# `"model"` is suggested for a constructor that takes this long, and over half of a start.
_SLOW_CONSTRUCTOR_S = 0.5


class Candidate(NamedTuple):
    """A template that is ready."""

    idle_s: float
    """Since it was last in use."""
    since_fork_s: float
    keep_s: float | None
    is_wanted: bool = True
    is_cheap: bool = False
    has_replicas: bool = False
    """If so, they share most of its memory, and dropping it would free little."""


def to_drop(
    candidates: Sequence[Candidate], free_memory_share: float
) -> Iterator[tuple[int, Literal["unneeded", "memory"]]]:
    """Yield the index of each template to drop now, and the cause."""
    spare = []
    has_dropped = False
    for index, candidate in enumerate(candidates):
        if _is_unneeded(candidate):
            has_dropped = True
            yield index, "unneeded"
        elif not candidate.has_replicas:
            spare.append(index)
    if spare and not has_dropped and free_memory_share < _MIN_FREE_SHARE:
        yield max(spare, key=lambda index: candidates[index].idle_s), "memory"


def _is_unneeded(candidate: Candidate) -> bool:
    if candidate.since_fork_s < _FORK_GRACE_S:
        return False
    if not candidate.is_wanted:
        return True
    if candidate.is_cheap:
        return candidate.since_fork_s > _CHEAP_KEEP_S
    keep_s = _UNCLAIMED_KEEP_S if candidate.keep_s is None else candidate.keep_s
    return candidate.idle_s > keep_s


def startup_now(cold_s: float | None, warm_s: float | None, saved_s: float | None) -> float | None:
    """How long the next replica will take. `saved_s` is that of its template, or None without one.

    `cold_s` and `warm_s` are those of earlier replicas, and None until there has been one.
    """
    if saved_s is None:
        return cold_s
    if warm_s is not None or cold_s is None:
        return warm_s
    return max(cold_s - saved_s, 0.1 * cold_s)


def would_model_help(constructor_s: float, start_s: float) -> bool:
    return constructor_s >= _SLOW_CONSTRUCTOR_S and constructor_s > start_s / 2
