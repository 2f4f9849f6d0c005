"""The dashboard, in a real browser."""

import os
import shutil
import signal

import pytest

from tests.support.harness import Instance, fetch, wait_until

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1280,1000"
)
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
        await asyncio.sleep(0.2)

app = Model.bind()
"""
BROKEN = APP.replace("pass", "wait_for_gate('fail'); raise RuntimeError('no weights')")


class Page:
    def __init__(self, driver):
        self.driver = driver

    def each(self, selector, expression="one.innerText"):
        """Of the visible elements, in one step, since the page changes every second."""
        script = f"""return [...document.querySelectorAll(arguments[0])]
            .filter((one) => one.checkVisibility()).map((one) => {expression})"""
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        return " ".join(" ".join(self.each(selector)).split())

    def wait_for(self, selector, text):
        wait_until(lambda: text in self.text(selector), 60, 0.2)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Instance(tmp_path_factory.mktemp("served")) as made:
        made.start().deploy(APP)
        yield made


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    if not (CHROMIUM and DRIVER):
        pytest.skip("needs chromium and chromedriver (Debian's chromium and chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in QUIET.split() + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as driver:
        yield driver


@pytest.fixture
def page(browser, served):
    browser.get("about:blank")
    browser.get(served.cli("dashboard", "--no-open").stdout.strip())
    page = Page(browser)
    page.wait_for("#connection", "Live")
    yield page
    # Script errors and breaches of the content security policy both land here.
    assert not [line for line in browser.get_log("browser") if line["source"] != "network"]


def test_the_files_need_no_token_and_the_data_does(served):
    for path in ("/", "/dashboard.js", "/dashboard.css"):
        reply = fetch(served.admin_port, path)
        assert reply.status == 200
        assert "default-src 'none'" in reply.headers["content-security-policy"]
    for path in ("applications/", "events", "logs", "errors", "timeline"):
        assert fetch(served.admin_port, f"/api/serve/{path}").status == 401


def test_the_command_opens_the_url_that_it_prints(served):
    opener = served.write("opener.sh", '#!/bin/sh\necho "$1" >> opened.record\n')
    opener.chmod(0o755)
    served.cli("dashboard", "--no-open", env={"BROWSER": str(opener)})
    printed = served.cli("dashboard", env={"BROWSER": str(opener)}).stdout
    assert printed == f"http://127.0.0.1:{served.admin_port}/#token={served.token}\n"
    assert wait_until(lambda: served.records("opened")) == [printed.strip()]


def test_it_shows_a_scale_up_and_a_rollback(page, served):
    assert "token" not in page.driver.current_url
    page.wait_for("#figures", "Replicas ready 1 / 1")
    good = served.app()["version"]
    with served.traffic(8) as traffic:
        page.wait_for("#figures", "Replicas ready 3 / 3")
        page.wait_for("figcaption", "Replicas ready 3 target 3")
        page.wait_for("#events", "→ 3: ")
        assert len(page.each("#nodes .chip.good")) == 3
        assert len(page.each("figure:has(.marker.scale-event)")) == 4
        heights = page.each("figure .area", "one.getBBox().height")
        assert sum(height > 10 for height in heights) >= 4

        served.deploy(BROKEN, "--no-wait")
        page.wait_for("#update", f"Deploying version {served.app()['version']} Model: 0 of 3 ready")
        page.wait_for("#nodes .chip.busy", "Model-")
        served.open_gate("fail")
        page.wait_for("#notice", f"rolled back to {good}")
        page.wait_for("#events", f"rolling back to {good}")
        page.wait_for("#apps", f"Running version {good} at /")
        page.wait_for("#title", "Healthy")
    assert not traffic.failures
    assert not page.each("#update")
    page.find("#notice summary").click()
    page.wait_for("#notice pre", "RuntimeError: no weights")
    assert len(page.each("figure:first-child .marker.deploy-event")) >= 2


def test_an_error_is_shown_as_text_with_its_traceback_which_stays_open(page, served):
    served.get("/fail", headers={"x-request-id": "<b>first</b>"})
    page.wait_for("#errors summary", f"ValueError: {MARKUP}")
    page.find("#errors summary").click()
    page.wait_for("#errors", "request <b>first</b>")
    served.get("/fail")
    page.wait_for("#errors summary", "× 2")
    assert "in __call__ raise ValueError" in page.text("#errors pre")
    assert not page.each("main img, main b")


def test_it_shows_that_a_healthy_deployment_is_failing(page, served):
    for _ in range(5):
        served.get("/fail")
    page.wait_for("#notice .bad", "failing: ")
    page.wait_for("#notice", f"The latest exception: ValueError: {MARKUP}")
    assert page.each("#apps button .bad")
    assert not page.each("main img")


def test_it_follows_the_systems_theme_unless_one_is_chosen(page):
    def is_dark():
        [colour] = page.each("body", "getComputedStyle(one).backgroundColor")
        return int(colour.removeprefix("rgb(").partition(",")[0]) < 128

    for scheme in ("light", "dark"):
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        assert is_dark() == (scheme == "dark")
    page.find("#theme [value=light]").click()
    assert not is_dark()


def test_a_wrong_token_shows_nothing_and_the_right_one_can_be_typed(page, served):
    page.driver.get(f"http://127.0.0.1:{served.admin_port}/#token=wrong")
    page.wait_for("#login", "That token was refused")
    assert "Model" not in page.text("body")
    page.find("#token").send_keys(served.token, "\n")
    page.wait_for("#title", "default / Model")


def test_it_says_when_it_loses_the_controller_and_recovers(page, served):
    controller = served.status()["controller_info"]["pid"]
    os.kill(controller, signal.SIGSTOP)
    try:
        page.wait_for("#lost", "The controller is not answering")
        assert page.text("#connection") == "Disconnected"
    finally:
        os.kill(controller, signal.SIGKILL)
    page.wait_for("#connection", "Live")
    assert not page.each("#lost")


def test_it_shows_a_canary_beside_the_stable_version(page, served):
    served.deploy(APP)
    old = served.app()["version"]
    served.deploy(APP.replace("0.2", "0.1"), "--canary", 25)
    new = served.app()["version"]
    page.wait_for("#update", f"Canary of version {new}: serving, 25% of requests Model, old {old}")
    assert f"Model, new {new}" in page.text("#update")
    titles = " ".join(page.each("#nodes .chip", "one.title"))
    assert old in titles and new in titles
    served.cli("rollback")
