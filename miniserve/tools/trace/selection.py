"""Choosing the rows of one application or deployment in an access log.

A row is a request. With `--access-log-inner`, a row whose `kind` is "call" is a handle call, and
one whose `kind` is "batch" is the part of a call that a batch took.
"""

import statistics
from collections import Counter
from typing import Any, NamedTuple

from miniserve.config.suggestions import name_hint_with_list
from miniserve.exceptions import ConfigError


class BatchFit(NamedTuple):
    """A straight line through the logged batches' sizes and times."""

    largest: int
    overhead_s: float
    per_request_s: float


class Selection:
    """Decides on each row in turn, and remembers what it has seen."""

    def __init__(self, app: str | None = None, deployment: str | None = None) -> None:
        self.apps: Counter[str] = Counter()
        """The applications of the chosen rows."""
        self.deployment: str | None = None
        """The deployment of the last chosen row, if the log names it."""
        self.slots: int | None = None
        """Its `max_ongoing_requests`, if the log has that."""
        self._wanted_app = app
        self._wanted_deployment = deployment
        self._seen: set[tuple[str, str]] = set()
        self._batches: dict[str, list[tuple[int, float]]] = {}

    def admits(self, values: dict[str, Any]) -> bool:
        app = str(values.get("app") or "")
        deployment = str(values.get("deployment") or "")
        kind = values.get("kind") if app and deployment else None
        self._seen.add((app, deployment))
        if self._wanted_app not in (None, app) or self._wanted_deployment not in (None, deployment):
            return False
        if kind == "batch":
            self._add_batch(deployment, values)
            return False
        if kind == "call" and self._wanted_deployment is None:
            return False

        if app:
            self.apps[app] += 1
        self.deployment = deployment or None
        slots = str(values.get("max_ongoing_requests"))
        if slots.isdecimal():
            self.slots = int(slots)
        return True

    def _add_batch(self, deployment: str, values: dict[str, Any]) -> None:
        size = values.get("batch_size")
        seconds = values.get("duration_s")
        if isinstance(size, int) and size > 0 and isinstance(seconds, float):
            self._batches.setdefault(deployment, []).append((size, seconds))

    def fit_batches(self) -> BatchFit | None:
        """If the sizes do not tell the two parts apart, every request is charged its full share."""
        batches = self._batches.get(self.deployment or "")
        if not batches:
            return None
        sizes, times = zip(*batches, strict=True)
        if len(set(sizes)) > 1:
            slope, intercept = statistics.linear_regression(sizes, times)
            if slope < 0:
                return BatchFit(max(sizes), statistics.fmean(times), 0)
            if intercept >= 0:
                return BatchFit(max(sizes), intercept, slope)
        return BatchFit(max(sizes), 0, sum(times) / sum(sizes))

    def check_found(self, path: str) -> None:
        """Raise ConfigError if the trace lacks the wanted application or deployment."""
        apps = {app for app, _ in self._seen if app}
        if self._wanted_app is not None and self._wanted_app not in apps:
            hint = "It has no app column."
            if apps:
                hint = name_hint_with_list(self._wanted_app, apps)
            raise ConfigError(f"{path} has no application {self._wanted_app!r}. {hint}")

        deployments = {name for app, name in self._seen if name and self._wanted_app in (None, app)}
        if self._wanted_deployment is not None and self._wanted_deployment not in deployments:
            hint = "It names no deployments."
            if deployments:
                hint = name_hint_with_list(self._wanted_deployment, deployments)
            raise ConfigError(
                f"{path} has no deployment {self._wanted_deployment!r}. {hint} An instance logs "
                "the deployments behind an ingress only with --access-log-inner."
            )
