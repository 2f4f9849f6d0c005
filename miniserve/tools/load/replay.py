"""Turns a trace into the requests that replay it."""

import itertools
from collections.abc import Iterator, Sequence

from miniserve.tools.load.bodies import Body
from miniserve.tools.load.request import Request
from miniserve.tools.trace import Trace


class Replay:
    """Raises ConfigError for a method that cannot be sent, before anything is sent.

    `bodies` go in turn to the requests for which the trace has none. With `keeps_method`, the
    method of `base` overrides the trace's.
    """

    def __init__(
        self, trace: Trace, base: Request, bodies: Sequence[Body], *, keeps_method: bool
    ) -> None:
        self._trace = trace
        self._bodies = bodies
        self._keeps_method = keeps_method
        self._lines = trace.requests or [(None, None)] * len(trace.arrivals)
        self._request_by_line = {
            (method, target): base.replaying(None if keeps_method else method, target)
            for method, target in set(self._lines)
        }

    @property
    def lacks_bodies(self) -> bool:
        has_posts = any(method == "POST" for method, _ in self._request_by_line)
        return has_posts and not self._bodies and not self._trace.bodies

    def schedule(self, speed: float) -> Iterator[tuple[float, Request]]:
        spare_bodies = itertools.cycle(self._bodies)
        for index, (method, target) in enumerate(self._lines):
            request = self._request_by_line[method, target]
            own_body = self._trace.bodies and self._trace.bodies[index]
            if own_body:
                request = request.with_body(Body.of(own_body))
                if method is None and not self._keeps_method:
                    request = request._replace(method="POST")
            elif self._bodies and (self._keeps_method or request.method not in ("GET", "HEAD")):
                request = request.with_body(next(spare_bodies))
            yield self._trace.arrivals[index] / speed, request
