"""Models of other autoscalers' default rules, for the simulator. They are not the programs."""

import math

from miniserve.policy.autoscaling.signals import Decision
from miniserve.policy.autoscaling.windows import RollingMax, RollingMean


class Model:
    """Looks at the load every `period_s`, and keeps between 1 and 100 replicas."""

    quiet = False
    period_s = 0.0

    def __init__(self):
        self.seen_at = self.decided_at = 0.0

    def decide(self, now, sample, capacity):
        self.observe(now - self.seen_at, sample.mean)
        self.seen_at = now
        if now - self.decided_at < self.period_s:
            return None
        self.decided_at = now
        count = min(max(self.count(now, capacity), 1), 100)
        return None if count == capacity.target else Decision(count, "")


class RayServe(Model):
    """Target 2 over 30 s. The latest wish applies after 30 s above the count, or 600 s below."""

    def __init__(self):
        super().__init__()
        self.mean = RollingMean(30)
        self.direction, self.since = 0, 0.0

    def observe(self, span_s, load):
        self.load = self.mean.add(span_s, load)

    def count(self, now, capacity):
        wish = min(max(math.ceil(self.load / 2), 1), 100)
        direction = (wish > capacity.target) - (wish < capacity.target)
        if direction != self.direction:
            self.direction, self.since = direction, now
        if now - self.since < (30 if direction > 0 else 600):
            return capacity.target
        self.direction = 0
        return wish


class Knative(Model):
    """70% of the slots over 60 s. At twice the count over 6 s it panics: no fall for 60 s."""

    period_s = 2.0

    def __init__(self):
        super().__init__()
        self.stable_mean, self.panic_mean = RollingMean(60), RollingMean(6)
        self.panic_until = 0.0

    def observe(self, span_s, load):
        self.stable = self.stable_mean.add(span_s, load)
        self.panic = self.panic_mean.add(span_s, load)

    def count(self, now, capacity):
        stable, panic = (
            math.ceil(load / (0.7 * capacity.slots)) for load in (self.stable, self.panic)
        )
        if panic >= 2 * max(capacity.ready, 1):
            self.panic_until = now + 60
        if now < self.panic_until:
            return max(capacity.target, panic, stable)
        return max(stable, capacity.ready // 2)


class KubernetesHpa(Model):
    """70% of the slots every 15 s, 10% tolerance, and down only to the highest wish of 300 s."""

    period_s = 15.0

    def __init__(self):
        super().__init__()
        self.mean, self.wishes = RollingMean(15), RollingMax()

    def observe(self, span_s, load):
        self.load = self.mean.add(span_s, load)

    def count(self, now, capacity):
        exact = self.load / (0.7 * capacity.slots)
        wish = capacity.target if abs(exact / capacity.target - 1) <= 0.1 else math.ceil(exact)
        highest = self.wishes.add(now, wish, 300)
        if wish > capacity.target:
            return min(wish, max(2 * capacity.target, capacity.target + 4))
        return min(capacity.target, highest)


MODELS = {"Ray Serve": RayServe, "Knative": Knative, "Kubernetes HPA": KubernetesHpa}
