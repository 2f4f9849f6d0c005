"""An application that holds all of `max_connections` leaves the others unaffected."""

import contextlib
import json

import pytest

from tests.support.harness import Instance, wait_until
from tests.support.raw_http import APP, Wire, ask, head, proxy_of

LIMIT = 12


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("shares")) as made:
        made.start("--http-options", json.dumps({"max_connections": LIMIT}))
        one_slot = APP.replace("max_ongoing_requests=100", "max_ongoing_requests=1")
        made.deploy(one_slot, "--name", "narrow", "--route-prefix", "/", module="narrow")
        made.deploy(APP, "--name", "wide", "--route-prefix", "/wide", module="wide")
        made.deploy(APP, "--name", "other", "--route-prefix", "/other", module="other")
        yield made


@pytest.fixture
def connect(server):
    """Opens connections that last until the test ends."""

    def has_no_client():
        connections = proxy_of(server).net_connections("tcp")
        return not [one for one in connections if one.raddr and one.laddr.port == server.port]

    wait_until(has_no_client)
    with contextlib.ExitStack() as stack:
        yield lambda data=b"": stack.enter_context(Wire(server.port, data))


def fill_queue(server, connect, gate):
    """Hold every connection with a request to the application that has one slot."""
    wires = [connect(head(f"/held?{gate}")) for _ in range(LIMIT)]
    wait_until(lambda: server.deployment(app="narrow")["queued"] == LIMIT - 1)
    return wires


def test_a_full_queue_gives_way_to_other_apps_and_the_health_check(server, connect):
    flood = fill_queue(server, connect, "queue")
    assert ask(server.port, head("/")).status == 503
    assert connect(head("/-/healthz")).reply().status == 200
    assert [connect(head("/other")).reply().status for _ in range(3)] == [200] * 3
    assert ask(server.port, head("/")).status == 503

    server.open_gate("queue")
    replies = [wire.reply() for wire in flood]
    assert [reply.status for reply in replies] == [200] * (LIMIT - 4) + [503] * 4
    assert f"max_connections is {LIMIT}" in replies[-1].text
    assert replies[-1].headers["retry-after"]
    assert server.records("queue").count("began") == LIMIT - 4


def test_an_app_takes_no_more_than_an_equal_share_from_another(server, connect):
    fill_queue(server, connect, "equal")
    statuses = [connect(head("/other")).reply().status for _ in range(LIMIT)]
    server.open_gate("equal")
    assert statuses == [200] * (LIMIT // 2) + [503] * (LIMIT // 2)


def test_running_requests_give_up_their_places_but_are_finished(server, connect):
    flood = [connect(head("/wide/held?running")) for _ in range(LIMIT)]
    wait_until(lambda: len(server.records("running")) == LIMIT)
    assert connect(head("/other")).reply().status == 200

    server.open_gate("running")
    replies = [wire.reply() for wire in flood]
    assert [reply.text for reply in replies] == ["last"] * LIMIT
    assert [reply.headers["connection"] for reply in replies].count("close") == 1


def test_an_idle_connection_gives_way_before_a_waiting_request(server, connect):
    idle = connect(head("/"))
    assert idle.reply().status == 200
    flood = [connect(head("/held?idle")) for _ in range(LIMIT - 1)]
    wait_until(lambda: server.deployment(app="narrow")["queued"] == LIMIT - 2)
    assert connect(head("/other")).reply().status == 200
    assert idle.rest() == b""

    server.open_gate("idle")
    assert [wire.reply().status for wire in flood] == [200] * (LIMIT - 1)


def test_a_connection_belongs_to_the_app_of_its_latest_request(server, connect):
    """A load balancer reuses its connections for every application."""
    pool = [connect(head("/other")) for _ in range(LIMIT)]
    for wire in pool:
        assert wire.reply().status == 200
        wire.send(head("/held?pool"))
    wait_until(lambda: server.deployment(app="narrow")["queued"] == LIMIT - 1)
    status = connect(head("/other")).reply().status
    server.open_gate("pool")
    assert status == 200


def test_a_silent_connection_past_the_limit_gets_503(server, connect):
    for _ in range(LIMIT):
        assert connect(head("/other")).reply().status == 200
    assert connect().reply().status == 503
