"""Updates that start well and then fail their requests, on real processes."""

import pytest

from tests.support.harness import wait_until

SOURCE = """
import itertools
calls = itertools.count(1)

@serve.deployment(**{options!r})
class Model:
    async def __call__(self):
        await asyncio.sleep({service_s})
        if next(calls) % {period} == 0:
            raise ValueError("{version} is broken")
        return "{version}"

app = Model.bind()
"""
NEVER = 10**9


def deploy(app, version, *flags, fails_every=NEVER, service_s=0, **options):
    source = SOURCE.format(
        version=version, period=fails_every, service_s=service_s, options=options
    )
    app.write(source)
    app.deploy("--no-wait", *flags)


@pytest.fixture
def after_v1(app):
    """Deploys v1, and returns about 50 requests a second once v1 has answered 60."""
    running = []

    def begin(**how):
        deploy(app, "v1", **how)
        app.wait_until_running()
        traffic = app.instance.traffic(1, f"/{app.name}/", pause_s=0.02)
        running.append(traffic.__enter__())
        traffic.wait_for_more(60)
        return traffic

    yield begin
    for traffic in running:
        traffic.__exit__()


@pytest.mark.parametrize("fails_every, flags", [(1, ()), (3, ()), (1, ("--canary", "25"))])
def test_a_version_that_fails_requests_is_rolled_back(app, after_v1, fails_every, flags):
    traffic = after_v1()
    deploy(app, "v2", *flags, fails_every=fails_every)
    wait_until(lambda: app.outcomes() == ["succeeded", "rolled_back"])
    app.wait_until_running()
    traffic.wait_for_more(12)
    assert [outcome.text for outcome in traffic.outcomes[-10:]] == ["v1"] * 10
    events = [event["message"] for event in app.instance.events() if event["app"] == app.name]
    (verdict,) = [message for message in events if "the new version failed" in message]
    assert "failed 0 of" in verdict and "ValueError: v2 is broken" in verdict


def test_a_version_that_fails_as_often_as_the_old_one_stays(app, after_v1):
    after_v1(fails_every=5)
    deploy(app, "v2", fails_every=5, rollback_window_s=2)
    wait_until(lambda: app.outcomes()[1] != "deploying" and not app.status()["is_watched"])
    assert (app.outcomes(), app.status()["warnings"]) == (["succeeded", "succeeded"], [])


def test_a_slower_version_stays_with_a_warning(app, after_v1):
    after_v1()
    deploy(app, "v2", service_s=0.04)
    (warning,) = wait_until(lambda: app.status()["warnings"])
    assert "slower" in warning and app.outcomes() == ["succeeded", "succeeded"]


ASGI_SOURCE = """
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from miniserve.exceptions import BackPressureError

api = FastAPI()

async def broken_stream():
    yield "begun"
    raise ValueError("in the stream")

@serve.deployment(rollback_window_s={window_s})
@serve.ingress(api)
class Model:
    @api.get("/")
    async def answer(self):
        {body}

app = Model.bind()
"""


def test_an_exception_after_a_stream_has_begun_is_an_error(app, after_v1):
    after_v1()
    app.write(ASGI_SOURCE.format(window_s=60, body="return StreamingResponse(broken_stream())"))
    app.deploy("--no-wait")
    wait_until(lambda: app.outcomes() == ["succeeded", "rolled_back"])
    assert "the new version failed" in app.status()["message"]


def test_a_refusal_that_an_asgi_app_passes_on_is_no_error(app, after_v1):
    traffic = after_v1()
    app.write(ASGI_SOURCE.format(window_s=2, body="raise BackPressureError('full')"))
    app.deploy()
    (warning,) = wait_until(lambda: app.status()["warnings"])
    assert warning.endswith("too little traffic to judge the update: 0 requests.")
    assert 503 in {outcome.status for outcome in traffic.failures}
