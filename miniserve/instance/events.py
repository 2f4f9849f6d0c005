"""Reads an instance's events in order, as they happen."""

from collections.abc import Iterator

from miniserve.instance.client import Client, Json

# How long the server may hold a request while no event comes. Its limit is 30 seconds.
LONG_POLL_S = 20


class EventFeed:
    """Returns each event once, starting with the one that follows the id `after`.

    `filters` are those of the events route: `app` and `deployment`.
    """

    def __init__(self, client: Client, after: int = 0, **filters: str) -> None:
        self._client = client
        self._last_id = after
        self._filters = filters

    def poll(self, wait_s: float = 0) -> list[Json]:
        """Return the new events. If there are none, wait up to `wait_s` for the first."""
        # The route reads `after=0` as "the latest events", which could skip the first ones.
        # Ids are whole numbers, so adding a half selects the same events and is never 0.
        after = self._last_id + 0.5
        events: list[Json] = self._client.get("events", after=after, wait_s=wait_s, **self._filters)
        if events:
            self._last_id = events[-1]["id"]
        return events

    def follow(self) -> Iterator[Json]:
        """Yield events for as long as the instance answers."""
        while True:
            yield from self.poll(LONG_POLL_S)

    def skip_to(self, event_id: int) -> None:
        """Treat the events up to and including this one as read."""
        self._last_id = max(self._last_id, event_id)
