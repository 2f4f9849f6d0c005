"""The maximum, minimum and mean over a sliding window of time.

Adding a value takes amortized constant time, however long the window is.
"""

from collections import deque


class RollingMax:
    """The highest value in a sliding window, kept in a monotonic queue."""

    def __init__(self) -> None:
        # (time, value) pairs, from the oldest and highest to the newest and lowest.
        self._candidates: deque[tuple[float, float]] = deque()

    def add(self, now: float, value: float, window_s: float) -> float:
        """Record a value, and return the highest one that is at most `window_s` old."""
        candidates = self._candidates
        # An older value that is no higher than the new one can never be the maximum again.
        while candidates and candidates[-1][1] <= value:
            candidates.pop()
        candidates.append((now, value))

        recorded_at, highest = candidates[0]
        while recorded_at < now - window_s:
            candidates.popleft()
            recorded_at, highest = candidates[0]
        return highest

    def clear(self) -> None:
        self._candidates.clear()


class RollingMin:
    """The lowest value in a sliding window."""

    def __init__(self) -> None:
        self._negated = RollingMax()

    def add(self, now: float, value: float, window_s: float) -> float:
        """Record a value, and return the lowest one that is at most `window_s` old."""
        return -self._negated.add(now, -value, window_s)


class RollingMean:
    """The time-weighted mean of the last `window_s` seconds.

    Until that much time has been recorded, the mean covers the time recorded so far.
    """

    def __init__(self, window_s: float) -> None:
        self._window_s = window_s
        self._spans: deque[tuple[float, float]] = deque()  # (seconds, value), oldest first
        self._covered_s = 0.0
        self._integral = 0.0  # The sum of seconds × value over the spans.

    def add(self, span_s: float, value: float) -> float:
        """Record a value that lasted for `span_s`, and return the mean."""
        self._spans.append((span_s, value))
        self._covered_s += span_s
        self._integral += span_s * value
        self._trim_to_window()
        if self._covered_s <= 0:
            return value
        # Float error can leave the running sum slightly below zero.
        return max(0.0, self._integral) / self._covered_s

    def _trim_to_window(self) -> None:
        """Drop the spans that have left the window, and shorten one that has partly left it."""
        while self._covered_s > self._window_s and self._spans:
            span_s, value = self._spans.popleft()
            excess_s = self._covered_s - self._window_s
            dropped_s = min(span_s, excess_s)
            self._integral -= dropped_s * value
            self._covered_s -= dropped_s
            if dropped_s < span_s:
                self._spans.appendleft((span_s - dropped_s, value))
                return

    def fill_with_zero(self) -> None:
        """Replace every recorded value with zero. The time that is covered stays the same."""
        self._spans = deque([(self._covered_s, 0.0)])
        self._integral = 0.0
