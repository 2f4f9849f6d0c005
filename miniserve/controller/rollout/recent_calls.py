"""The last calls of one version, however long ago they were: a list of chunks, oldest first.

The stable version's list is stored with its deployment, as the baseline for the next update.
"""

from itertools import zip_longest

from miniserve.controller.histogram import Histogram
from miniserve.controller.records import CallChunk
from miniserve.policy.verdict import FALSE_ROLLBACK_RISK, Tally, is_clearly_worse
from miniserve.wire.messages import RevisionLoad

# Together these keep at least 1,000 requests. A report is never divided, so under heavy traffic
# they keep the last 40 reports.
_CHUNK_REQUESTS = 25
_KEPT_CHUNKS = 40
_LATEST_CHUNKS = 2


def add_calls(chunks: list[CallChunk], load: RevisionLoad, *, is_timed: bool = True) -> None:
    """Add a report's calls. Without `is_timed`, their service times are left out."""
    if not load.requests:
        return
    if not chunks or chunks[-1].requests >= _CHUNK_REQUESTS:
        chunks.append(CallChunk())
        del chunks[:-_KEPT_CHUNKS]
    chunk = chunks[-1]
    chunk.requests += load.requests
    chunk.errors += load.errors
    if is_timed:
        counts = zip_longest(chunk.success_times, load.service_times, load.other_times, fillvalue=0)
        chunk.success_times = [present + ended - other for present, ended, other in counts]


def tally_of(chunks: list[CallChunk]) -> Tally:
    requests = sum(chunk.requests for chunk in chunks)
    errors = sum(chunk.errors for chunk in chunks)
    return Tally(requests, errors)


def history_of(chunks: list[CallChunk]) -> Tally:
    """The requests to compare a new version with: all, unless an outage has just begun.

    So an update that is meant to end an outage is not blamed for it.
    """
    latest = tally_of(chunks[-_LATEST_CHUNKS:])
    earlier = tally_of(chunks[:-_LATEST_CHUNKS])
    if is_clearly_worse(latest, earlier, FALSE_ROLLBACK_RISK):
        return latest
    return earlier.plus(latest)


def success_times_of(chunks: list[CallChunk]) -> Histogram:
    times = Histogram()
    for chunk in chunks:
        times.add(chunk.success_times, 0)
    return times


def next_baseline(old: list[CallChunk], new: list[CallChunk]) -> list[CallChunk]:
    """The baseline after an update. A version with hardly any calls inherits the old one's."""
    if tally_of(new).requests >= _CHUNK_REQUESTS:
        return new
    return (old + new)[-_KEPT_CHUNKS:]
