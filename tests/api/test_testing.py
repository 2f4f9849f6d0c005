import os
import socket
from urllib.parse import urlsplit

import pytest

import miniserve as serve
from miniserve.exceptions import DeployFailedError
from miniserve.testing import TestClient
from tests.support.harness import family, is_alive, wait_until


def doubler():
    @serve.deployment
    class Doubler:
        async def __call__(self, request):
            return 2 * await request.json()

        def name(self):
            return "doubler"

    return Doubler.bind()


def test_the_client_serves_like_a_real_server_and_leaves_nothing(capfd):
    before, environment = set(family(os.getpid())), dict(os.environ)
    with TestClient(doubler()) as client:
        assert client.post(json=21).json() == 42
        failed = client.post(json={})
        assert (failed.status_code, failed.text) == (500, "Internal Server Error")
        assert client.handle.name.remote().result() == "doubler"
        with pytest.raises(RuntimeError, match="already serving"):
            TestClient(doubler())
        started, home = set(family(os.getpid())) - before, os.environ["MINISERVE_HOME"]
    assert started and not any(map(is_alive, started))
    assert not os.path.exists(home) and dict(os.environ) == environment
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(client.url).port))
    assert "TypeError: unsupported operand" in capfd.readouterr().err


def test_an_app_that_cannot_start_raises_its_cause_and_leaves_nothing():
    @serve.deployment(max_constructor_retry_count=1)
    class Broken:
        def __init__(self):
            raise OSError("no weights")

    before = set(family(os.getpid()))
    with pytest.raises(DeployFailedError, match="no weights"):
        TestClient(Broken.bind())
    wait_until(lambda: set(family(os.getpid())) <= before, 5)
    with TestClient(doubler(), route_prefix="/twice") as client:
        assert client.post("/twice", json=[1]).json() == [1, 1]
