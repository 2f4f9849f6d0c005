"""The dashboard, as one application is scaled, updated and rolled back."""

import os
import re
import signal

import pytest

from tests.support.harness import Instance, fetch, stays, wait_until

ESCAPE = "\ue00c"
MARKUP = "<img src=x onerror=alert(1)>"
APP = """
@serve.deployment(
    autoscaling_config={
        "max_replicas": 3, "target_ongoing_requests": 2, "upscale_delay_s": 0.5,
        "downscale_delay_s": 600, "look_back_period_s": 1,
    },
    max_constructor_retry_count=1,
)
class Model:
    def __init__(self):
        pass

    async def __call__(self, request):
        if request.url.path == "/fail":
            raise ValueError("<img src=x onerror=alert(1)>")
        if request.url.path.startswith("/type"):
            raise type(request.url.path[1:], (Exception,), {})()
        await asyncio.sleep(0.2)

app = Model.bind()
"""
BROKEN = APP.replace("pass", "wait_for_gate('fail'); raise RuntimeError('no weights')")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("served")) as made:
        made.start().deploy(APP)
        yield made


def test_the_files_need_no_token_and_the_data_does(served):
    for path in ("/", "/dashboard.js", "/dashboard.css", "/dashboard/api.js"):
        reply = fetch(served.admin_port, path)
        assert reply.status == 200
        assert "default-src 'none'" in reply.headers["content-security-policy"]
    for path in ("applications/", "events", "logs", "errors", "timeline", "stacks", "slowest"):
        assert fetch(served.admin_port, f"/api/serve/{path}").status == 401
    for path in ("nosuch.js", "../dashboard.html", "%2e%2e/%2e%2e/dashboard.py", ""):
        assert fetch(served.admin_port, f"/dashboard/{path}").status == 404


def test_the_command_opens_the_url_that_it_prints(served):
    opener = served.write("opener.sh", '#!/bin/sh\necho "$1" >> opened.record\n')
    opener.chmod(0o755)
    served.cli("dashboard", "--no-open", env={"BROWSER": str(opener)})
    printed = served.cli("dashboard", env={"BROWSER": str(opener)}).stdout
    assert printed == f"http://127.0.0.1:{served.admin_port}/#token={served.token}\n"
    assert wait_until(lambda: served.records("opened")) == [printed.strip()]


def test_it_shows_a_scale_up_and_a_rollback(page, served):
    assert "token" not in page.driver.current_url
    page.click(".deployments a", "Model")
    page.wait_for("#figures", "Replicas ready 1 / 1")
    good = served.app()["version"]
    with served.traffic(8) as traffic:
        page.wait_for("#figures", "Replicas ready 3 / 3")
        page.wait_for("figcaption", "Replicas ready 3 target 3")
        page.wait_for("#events", "→ 3: ")
        assert re.match(r"\d{4}-\d\d-\d\d [\d:]{8} default / Model ", page.text("#events li"))
        assert len(page.each("#replicas .badge.good")) == 3
        assert len(page.each("figure:has(.marker.scale-event)")) == 4
        heights = page.each("figure .area", "one.getBBox().height")
        assert sum(height > 10 for height in heights) >= 4

        served.deploy(BROKEN, "--no-wait")
        page.wait_for("#update", f"Deploying version {served.app()['version']} Model: 0 of 3 ready")
        page.wait_for("#replicas .busy", "Starting")
        served.open_gate("fail")
        page.wait_for(".trouble", f"rolled back to {good}")
        page.wait_for("#events", f"rolling back to {good}")
        wait_until(lambda: page.text("#title .badge") == "Rolled back")
    assert not traffic.failures
    assert not page.each("#update")
    assert len(page.each("figure:first-child .marker.deploy-event")) >= 2

    page.click("#sections a", "Overview")
    page.wait_for(".deployments", "Model Rolled back")
    page.click("#attention summary")
    page.wait_for("#attention pre", "RuntimeError: no weights")
    page.click(".application a", "default")
    page.wait_for("#history", f"{good} Succeeded")
    assert page.each("#history .badge") == ["Rolled back", "Succeeded"]


def test_an_error_is_shown_as_text_with_its_true_count(page, served):
    page.click("#sections a", "Errors")
    page.wait_for("#errors", "No handler has raised since the controller started")
    for number in range(400):
        served.get("/fail", headers={"x-request-id": f"<b>{number}</b>"})
    page.wait_for("#errors summary", f"400 × ValueError: {MARKUP} default / Model at main.py:")
    page.click("#errors summary")
    request_ids = page.each("#errors a[href^='#/requests/']")
    assert len(set(request_ids)) == 10
    assert all(re.fullmatch(r"<b>3\d\d</b>", one) for one in request_ids)
    assert "in __call__ raise ValueError" in page.text("#errors pre")
    assert not page.each("main img, main b")
    page.click("#errors a", request_ids[0])
    page.wait_for("#log", f"ValueError: {MARKUP}")
    assert not page.each("main img, main b")


def test_it_shows_that_a_healthy_deployment_is_failing(page, served):
    for _ in range(5):
        served.get("/fail")
    page.wait_for("#attention .bad", f"The latest exception: ValueError: {MARKUP}")
    page.wait_for(".deployments .badge.bad", "Failing")
    assert not page.each("main img")


@pytest.mark.parametrize("address", ["errors", "apps/default/Model"])
def test_an_open_traceback_stays_where_it_is(page, served, address):
    name = f"type{len(address)}x"
    served.get(f"/{name}")
    page.go(f"#/{address}")
    page.click("#errors summary", name)

    def place():
        return page.each("#errors [open] pre", "Math.round(one.getBoundingClientRect().top)")

    [top] = place()
    for number in range(25):  # More than the controller keeps.
        served.get(f"/{name}{number}")
    served.cli("scale", "Model", "--min", 1, "--max", len(address) % 2 + 2)
    page.wait_for("#errors", f"{name}24")
    assert place() == [pytest.approx(top, abs=2)]
    assert name in page.text("#errors [open] pre")


def test_it_follows_the_systems_theme_unless_one_is_chosen(page):
    def is_dark():
        [colour] = page.each("body", "getComputedStyle(one).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0]) < 128

    for scheme in ("light", "dark"):
        page.set_scheme(scheme)
        assert is_dark() == (scheme == "dark")
    page.find("#theme [value=light]").click()
    assert not is_dark()


@pytest.mark.parametrize("stray", [".", "…", "%0Ax"])
def test_a_wrong_token_shows_nothing_and_the_right_one_can_be_typed(page, served, stray):
    page.go(f"#token={served.token}{stray}")
    page.wait_for("#login", "That token was refused")
    assert "Model" not in page.text("body")
    page.find("#token").send_keys(served.token, "\n")
    page.wait_for(".deployments", "Model")


def test_it_says_when_it_loses_the_controller_and_keeps_what_it_has_shown(page, served):
    def chart_start():
        return page.each("figure:last-child .series.good", "one.getBBox().x")[0]

    served.get("/fail")
    page.go("#/apps/default/Model")
    page.wait_for("#errors", "ValueError")
    start = wait_until(chart_start)
    controller = served.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGSTOP)
    try:
        page.wait_for("#lost", "The controller is not answering")
        assert page.text("#connection") == "Disconnected"
    finally:
        os.kill(controller, signal.SIGKILL)
    page.wait_for("#restarted", "The controller restarted at")
    page.wait_for("#errors", "before the controller restarted")
    assert not page.each("#lost")
    assert chart_start() <= start


def test_a_deployment_is_scaled_only_after_confirmation(page, served):
    def bounds():
        scaling = served.deployment()["deployment_config"]["autoscaling_config"]
        return scaling["min_replicas"], scaling["max_replicas"]

    def ask_for(low, high):
        for name, value in {"min_replicas": low, "max_replicas": high}.items():
            page.find(f"[name={name}]").clear()
            page.find(f"[name={name}]").send_keys(str(value))

    before = bounds()
    page.go("#/apps/default/Model")
    page.click("button", "Scale…")
    ask_for(2, 4)
    page.press(ESCAPE)
    stays(lambda: bounds() == before, 0.5)
    assert page.focused_text() == "Scale…"

    page.click("button", "Scale…")
    ask_for(5, 4)
    page.click("#proceed")
    page.wait_for("#refusal", "min_replicas")
    assert page.faint_texts() == []
    page.screenshot("dialog")
    ask_for(2, 4)
    page.click("#proceed")
    wait_until(lambda: bounds() == (2, 4) and not page.each("dialog"))


def test_a_canary_is_shown_beside_the_old_version_then_promoted_and_rolled_back(page, served):
    served.deploy(APP)
    old = served.app()["version"]
    served.deploy(APP.replace("0.2", "0.1"), "--canary", 50)
    new = served.app()["version"]
    page.go("#/apps/default/Model")
    page.wait_for("#update", f"Canary of version {new}: serving, 50% of requests")
    assert page.each("#update h3") == [f"Model, old {old}", f"Model, new {new}"]
    left, right = page.each("#update h3", "one.getBoundingClientRect()")
    assert left["top"] == right["top"]
    with served.traffic(2):
        latencies = "[data-key^=Latency] .series.blue"
        wait_until(
            lambda: [bool(one) for one in page.each(latencies, "one.getBBox().width")] == [1, 1]
        )
        page.screenshot("canary")

    page.click("button", "Promote…")
    page.wait_for("dialog", f"Promote version {new} of default?")
    page.click("#proceed")
    wait_until(lambda: served.app()["canary"] is None and served.app()["status"] == "RUNNING")
    assert served.app()["version"] == new

    page.go("#/apps/default")
    page.click("#history button", "Roll back to")
    page.wait_for("dialog", f"of version {old}, replaces it")
    page.click("#proceed")
    wait_until(lambda: served.app()["version"] == old)


def test_a_deployment_without_room_does_not_blame_max_replicas(page, served):
    source = """
        @serve.deployment(
            ray_actor_options={"num_gpus": 64},
            autoscaling_config={"min_replicas": 1, "max_replicas": 1},
        )
        def Big():
            pass

        app = Big.bind()
    """
    name = "a/<b> %41"
    served.deploy(source, "--name", name, "--route-prefix", "/big", "--no-wait", module="big")
    page.click(".deployments a", "Big")
    page.wait_for("#title", f"{name} / Big")
    page.wait_for("#why", "1 wanted, but there is no room for 1: ")
    assert "GPU" in page.text("#why")
