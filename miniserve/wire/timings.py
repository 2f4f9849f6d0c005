"""Where a call's time went: the handle calls and the batches that its handler waited for.

A replica collects a *step* for each of those, and returns them in the call's last frame. A step
that is a handle call has the timings of that call in turn. So the router of the outermost call
ends up with the whole tree, and no clocks of different processes are ever compared.

These are plain tuples, because every handle call pays for them. A new field goes at the end.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

MAX_STEPS = 200
"""A handler's further steps are not recorded."""
_MAX_STEPS_IN_TREE = 1000
"""Above this, a handler returns only its own steps, and not those below them."""

Timings = tuple[float, int, Sequence[Any]]
"""When the handler began, the number of steps in the whole tree, and the handler's own steps."""


class Step(NamedTuple):
    """The fields of a step's tuple."""

    app: str
    deployment: str
    replica_id: str
    """Empty if the call never reached a replica."""
    name: str
    """The method, or the batched function."""
    began_s: float
    """When it began to wait: on the handler's monotonic clock, or as `flatten` says."""
    wait_s: float
    run_s: float
    status: int
    batch_size: int
    """Zero for a handle call."""
    slots: int
    """The replica's `max_ongoing_requests`. Zero for a batch, and if there was no replica."""
    inner: Timings | None


_INNER = Step._fields.index("inner")


def pack(began_at: float, steps: list[Any]) -> Timings:
    count = len(steps)
    for step in steps:
        if step[_INNER] is not None:
            count += step[_INNER][1]
    if count > _MAX_STEPS_IN_TREE:
        return began_at, len(steps), [(*step[:_INNER], None) for step in steps]
    return began_at, count, steps


def flatten(timings: Timings | None, began_s: float, depth: int = 1) -> Iterator[tuple[int, Step]]:
    """Each step with its depth, in the order of a call tree.

    `began_s` is when the handler began, on the clock that the steps' `began_s` should have.
    """
    if timings is None:
        return
    handler_began_at, _, packed_steps = timings[:3]
    steps = [Step(*packed[: len(Step._fields)]) for packed in packed_steps]
    for step in sorted(steps, key=lambda step: step.began_s):
        step_began_s = began_s + step.began_s - handler_began_at
        yield depth, step._replace(began_s=step_began_s, inner=None)
        yield from flatten(step.inner, step_began_s + step.wait_s, depth + 1)
