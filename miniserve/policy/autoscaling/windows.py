"""Summaries of the recent past, each in constant time a sample."""

from collections import deque


class Highest:
    """The highest value of the last so many seconds."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, float]] = deque()

    def add(self, now: float, value: float, window_s: float) -> float:
        """Record a value, and return the highest that is at most `window_s` old."""
        falling = self._falling
        while falling and falling[-1][1] <= value:
            falling.pop()
        falling.append((now, value))
        while falling[0][0] < now - window_s:
            falling.popleft()
        return falling[0][1]

    def clear(self) -> None:
        self._falling.clear()


class Mean:
    """The mean over the last `window_s` seconds, or over as much of them as was seen."""

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._spans: deque[tuple[float, float]] = deque()
        self._seen_s = 0.0
        self._area = 0.0

    def add(self, span_s: float, value: float) -> float:
        """Record a value that held for `span_s`, and return the mean."""
        self._spans.append((span_s, value))
        self._seen_s += span_s
        self._area += span_s * value
        while self._seen_s > self._window_s and self._spans:
            span_s, old = self._spans.popleft()
            cut_s = min(span_s, excess_s := self._seen_s - self._window_s)
            self._area -= cut_s * old
            self._seen_s -= cut_s
            if excess_s < span_s:
                self._spans.appendleft((span_s - cut_s, old))
                break
        return max(0.0, self._area) / self._seen_s if self._seen_s > 0 else value

    def zero(self) -> None:
        """Take all the time seen so far to have held nothing."""
        self._spans = deque([(self._seen_s, 0.0)])
        self._area = 0.0
