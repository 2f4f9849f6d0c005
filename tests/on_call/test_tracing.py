"""Spans, as a receiver of OTLP over HTTP gets them."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.harness import wait_until

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PARENT_ID = "00f067aa0ba902b7"
SAMPLED = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "x-request-id": "traced"}

APP = """
    import sys

    @serve.deployment
    class Model:
        @serve.batch(batch_wait_timeout_s=0.01)
        async def predict(self, paths):
            if "/fail" in paths:
                raise ValueError("no such weights")
            return paths

    @serve.deployment
    class Front:
        def __init__(self, model):
            self.model = model

        async def __call__(self, request):
            if request.url.path == "/modules":
                return [name for name in sys.modules if name.startswith("opentelemetry")]
            if serve.get_trace_context() is not None:
                from opentelemetry import trace
                trace.get_tracer("user").start_span("own", serve.get_trace_context()).end()
            return await self.model.predict.remote(request.url.path)

    app = Front.bind(Model.bind())
"""

SPAN_TREE = {
    "proxy_http_request Front GET /": PARENT_ID,
    "route_to_replica Front __call__": "proxy_http_request Front GET /",
    "replica_handle_request Front __call__": "proxy_http_request Front GET /",
    "own": "replica_handle_request Front __call__",
    "handle_call Model predict": "replica_handle_request Front __call__",
    "route_to_replica Model predict": "handle_call Model predict",
    "replica_handle_request Model predict": "handle_call Model predict",
    "batch Model.predict": "replica_handle_request Model predict",
}


def variables_for(port):
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
    }


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                server.spans += [span for scope in resource.scope_spans for span in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.spans = []
        server.env = variables_for(server.server_port)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_request_is_one_tree_under_its_traceparent(instance, receiver):
    instance.serve(APP, env=receiver.env)
    unsampled = {"traceparent": f"00-{'1' * 32}-{PARENT_ID}-00"}
    assert instance.get("/", headers=unsampled).status == 200
    assert instance.get("/", headers=SAMPLED).status == 200
    wait_until(lambda: len(receiver.spans) >= len(SPAN_TREE))

    names = {span.span_id.hex(): span.name for span in receiver.spans}
    parents = {span.name: span.parent_span_id.hex() for span in receiver.spans}
    assert {name: names.get(parent, parent) for name, parent in parents.items()} == SPAN_TREE
    assert {span.trace_id.hex() for span in receiver.spans} == {TRACE_ID}
    for span in receiver.spans:
        attributes = {one.key: one.value for one in span.attributes}
        if span.name.startswith("batch"):
            assert attributes["batch_size"].int_value == 1
        elif span.name != "own":
            assert attributes["request_id"].string_value == "traced"


def test_a_failure_marks_its_spans_and_a_bad_traceparent_starts_a_trace(instance, receiver):
    instance.serve(APP, env=receiver.env)
    assert instance.get("/fail", headers={"traceparent": "00-zz"}).status == 500
    wait_until(lambda: len(receiver.spans) >= len(SPAN_TREE))
    failed = {span.name for span in receiver.spans if span.status.code == 2}
    assert failed == {name for name in SPAN_TREE if not name.startswith(("own", "route"))}
    assert len({span.trace_id for span in receiver.spans}) == 1


def test_the_last_spans_are_sent_at_shutdown(instance, receiver):
    instance.serve(APP, env=receiver.env | {"OTEL_BSP_SCHEDULE_DELAY": "600000"})
    instance.get("/", headers=SAMPLED)
    instance.cli("shutdown", "--yes")
    wait_until(lambda: {span.name for span in receiver.spans} == set(SPAN_TREE))


def test_a_collector_that_never_answers_holds_up_no_request_and_no_shutdown(instance):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        patient = {"OTEL_EXPORTER_OTLP_TIMEOUT": "600", "OTEL_BSP_MAX_QUEUE_SIZE": "512"}
        instance.serve(APP, env=variables_for(silent.getsockname()[1]) | patient)
        with instance.traffic(timeout_s=20) as traffic:
            traffic.wait_for_more(400)  # Their spans overflow the queues.
        assert not traffic.failures
        instance.launcher.terminate()
        assert instance.launcher.wait(30) == 0


def test_nothing_of_opentelemetry_is_imported_when_tracing_is_off(instance):
    assert instance.serve(APP).get("/modules").json() == []


def write_config(instance, tracing):
    instance.write("main.py", APP)
    applications = [{"import_path": "main:app"}]
    config = {"tracing_config": tracing, "applications": applications}
    return instance.write("serve.yaml", json.dumps(config))


def test_tracing_config_without_an_exporter_writes_files(instance):
    instance.start("--config", write_config(instance, {"enabled": True, "sampling_ratio": 1}))
    wait_until(lambda: instance.get("/").status == 200)
    instance.cli("shutdown", "--yes")
    instance.launcher.wait(30)
    files = instance.home.glob("**/spans/*.json")
    lines = [line for file in files for line in file.read_text().splitlines()]
    assert {json.loads(line)["name"] for line in lines} == set(SPAN_TREE)


def test_tracing_config_uses_the_users_exporter(instance):
    instance.write(
        "exporter.py",
        """
        from opentelemetry.sdk.trace import SpanProcessor

        class Recorder(SpanProcessor):
            def on_end(self, span):
                record("spans", span.name)

        def processors():
            return [Recorder()]
        """,
    )
    tracing = {"enabled": True, "sampling_ratio": 0, "exporter_import_path": "exporter:processors"}
    instance.run(write_config(instance, tracing))
    instance.get("/")
    instance.get("/", headers=SAMPLED)
    wait_until(lambda: len(instance.records("spans")) >= len(SPAN_TREE))
    assert sorted(instance.records("spans")) == sorted(SPAN_TREE)


def test_an_exporter_that_cannot_be_imported_is_logged_and_ends_nothing(instance):
    instance.run(write_config(instance, {"enabled": True, "exporter_import_path": "nosuch:make"}))
    assert instance.get("/").status == 200
    wait_until(lambda: "No module named 'nosuch'" in instance.launcher.output())
