"""The spans of a request. Those that Ray Serve has too have its names and attributes.

    proxy_http_request DEPLOYMENT METHOD ROUTE
      route_to_replica DEPLOYMENT METHOD            the wait in the queue
      replica_handle_request DEPLOYMENT METHOD      the handler
        handle_call DEPLOYMENT METHOD
          route_to_replica DEPLOYMENT METHOD
          replica_handle_request DEPLOYMENT METHOD
            batch FUNCTION

The parent of a span in another process travels in the call's `meta`.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from miniserve import __version__, _context
from miniserve.routing.call import Call
from miniserve.wire import frames

_FLUSH_TIMEOUT_S = 2
_HANDLER_METHOD = "__call__"
_HTTP_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
"""Any other stays out of a span's name, so that clients cannot make up names."""

_Attributes = dict[str, Any]


class Tracer:
    """Implements `Tracer` of `_context.py`."""

    def __init__(self, provider: TracerProvider) -> None:
        self._provider = provider
        self._tracer = provider.get_tracer("miniserve", __version__)

    def flush(self) -> None:
        """Export the last spans, without waiting long for a collector that is down."""
        thread = threading.Thread(target=self._provider.shutdown, daemon=True)
        thread.start()
        thread.join(_FLUSH_TIMEOUT_S)

    # At a router.

    def begin_request(self, request: Any, app: str, deployment: str, route: str) -> "_CallSpan":
        method = request.method.decode("latin-1")
        attributes = _attributes_of(request, app, deployment)
        attributes |= {"request_type": "http", "http.method": method, "http.route": route}
        if method not in _HTTP_METHODS:
            method = "HTTP"
        parent = _extract_from_headers(request.headers)
        name = f"proxy_http_request {deployment} {method} {route}"
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes)
        queue_name = f"route_to_replica {deployment} {_HANDLER_METHOD}"
        return _CallSpan(self._tracer, span, parent, request, queue_name, attributes)

    def begin_handle_call(self, call: Call, app: str, deployment: str, method: str) -> "_CallSpan":
        attributes = _attributes_of(call, app, deployment) | {"call_method": method}
        parent = context.get_current()
        name = f"handle_call {deployment} {method}"
        span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes)
        queue_name = f"route_to_replica {deployment} {method}"
        return _CallSpan(self._tracer, span, parent, call, queue_name, attributes)

    # In a replica.

    def wrap_handlers(self, handlers: dict[int, Any]) -> None:
        for kind, handler in handlers.items():
            handlers[kind] = partial(self._run_handler, handler)

    async def _run_handler(self, handler: Any, exchange: Any) -> Any:
        start = exchange.start
        replica = _context.get_replica_context()
        method = _HANDLER_METHOD
        if start.kind == frames.METHOD:
            method = start.method_name
        if frames.TRACE in start.meta or start.kind == frames.METHOD:
            parent = propagate.extract(start.meta.get(frames.TRACE, {}), Context())
        else:  # Only this deployment's `env_vars` have turned tracing on.
            parent = _extract_from_headers(start.headers)
        attributes = {
            "request_id": start.request_id,
            "app": replica.app_name,
            "deployment": replica.deployment,
            "replica_id": replica.replica_tag,
            "call_method": method,
            "route": start.route_prefix,
            "multiplexed_model_id": start.model_id,
        }
        name = f"replica_handle_request {replica.deployment} {method}"
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, attributes)
        context.attach(parent)  # For its baggage. The task ends with this call.
        with _running(span):
            return await handler(exchange)

    def current_context(self) -> Context:
        return context.get_current()

    @contextlib.contextmanager
    def batch_span(self, function: str, callers: list[Context]) -> Iterator[None]:
        """Each caller's trace gets a span. The batch's own calls are in the first sampled one."""
        name = f"batch {function}"
        attributes = {"batch_size": len(callers)}
        sampled = [caller for caller in callers if trace.get_current_span(caller).is_recording()]
        first, *others = sampled or callers[:1] or [Context()]
        links = [Link(trace.get_current_span(caller).get_span_context()) for caller in others]
        span = self._tracer.start_span(name, first, attributes=attributes, links=links)
        link_back = [Link(span.get_span_context())]
        with contextlib.ExitStack() as spans:
            for caller in others:
                copy = self._tracer.start_span(name, caller, attributes=attributes, links=link_back)
                spans.enter_context(_running(copy))
            spans.enter_context(_running(span))
            yield


class _CallSpan:
    """The span of a call at its router. Creating it makes it the parent of the call's handler."""

    def __init__(
        self,
        tracer: trace.Tracer,
        span: Span,
        parent: Context,
        call: Call,
        queue_name: str,
        attributes: _Attributes,
    ) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span, parent)
        self._queue_name = queue_name
        self._attributes = attributes
        carrier: dict[str, str] = {}
        propagate.inject(carrier, self._context)
        call.meta = {**call.meta, frames.TRACE: carrier}

    def end(self, call: Call) -> None:
        span = self._span
        if not span.is_recording():
            return
        if call.arrived_at:
            began_ns = _as_epoch_ns(call.arrived_at)
            wait = self._tracer.start_span(
                self._queue_name, self._context, attributes=self._attributes, start_time=began_ns
            )
            wait.end(_as_epoch_ns(call.sent_at or time.monotonic()))
        if "http.method" in self._attributes:
            span.set_attribute("http.status_code", call.status)
        if call.replica_id:
            span.set_attribute("replica_id", call.replica_id)
        if call.status >= 500 or call.has_timed_out:
            span.set_status(StatusCode.ERROR, f"status {call.status}")
        span.end()


@contextlib.contextmanager
def _running(span: Span) -> Iterator[None]:
    """Make the span the current one, and end it with the block. It records any exception."""
    with trace.use_span(span, end_on_exit=True):
        try:
            yield
        except asyncio.CancelledError:
            span.set_attribute("cancelled", True)
            raise


def _attributes_of(call: Call, app: str, deployment: str) -> _Attributes:
    request_id, _ = call.describe()
    return {"request_id": request_id, "app": app, "deployment": deployment}


def _extract_from_headers(headers: list[tuple[bytes, bytes]]) -> Context:
    fields = propagate.get_global_textmap().fields
    carrier: dict[str, list[str]] = {}
    for name, value in headers:
        if name.decode("latin-1") in fields:
            carrier.setdefault(name.decode("latin-1"), []).append(value.decode("latin-1"))
    return propagate.extract(carrier, Context())


def _as_epoch_ns(monotonic_s: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic_s) * 1e9)
