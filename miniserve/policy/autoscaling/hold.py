"""How long the adaptive policy keeps replicas."""

import math

from miniserve.policy.autoscaling.windows import Highest

_SMALL_FALL_HOLD_S = 60.0


class _Hold:
    """Keeps replicas after the need for them, for longer the more a restart would hurt."""

    def __init__(self) -> None:
        self._recent, self._minute, self._long, self._returned = (Highest() for _ in range(4))
        self._recent_need = self._long_need = 0.0

    def keep(self, now: float, count: int) -> None:
        self._recent.add(now, count, math.inf)

    def add(
        self, now: float, need: float, is_sudden: bool, hold_s: float, long_s: float
    ) -> tuple[int, float]:
        """The replicas to have, and over how many seconds they were needed."""
        # A need that outruns replicas which were let go earlier is likely to come a third time.
        is_sudden = is_sudden or not self._recent_need
        is_back = is_sudden and self._recent_need < min(need, self._long_need)
        returned = self._returned.add(now, min(need, self._long_need) if is_back else 0, long_s)
        self._recent_need = self._recent.add(now, need, hold_s)
        self._long_need = self._long.add(now, need, long_s)
        held = [(math.ceil(self._recent_need), hold_s), (math.ceil(returned), long_s)]
        # A small fall saves little, and is the one most often undone.
        minute = self._minute.add(now, need, _SMALL_FALL_HOLD_S)
        if self._recent_need and minute <= 1.25 * held[0][0] + 1:
            held.append((math.ceil(minute), _SMALL_FALL_HOLD_S))
        return max(held, key=lambda entry: entry[0])
