"""Each of four troubles is found on the overview, and explained by following its links."""

import pytest

from tests.support.harness import wait_until
from tests.support.troubled import STUCK_REQUEST, line_of, troubled

TAB, ENTER = "\ue004", "\ue007"


@pytest.fixture(scope="module")
def served(browser, shared):
    with troubled(shared):
        yield shared


def test_the_overview_marks_each_trouble_and_nothing_else(page, served):
    page.wait_for("#attention", "Growing")
    cells = "[one.cells[0].innerText, one.cells[1].innerText]"
    assert dict(page.each(".deployments tbody tr", cells)) == {
        "Prices": "Failing",
        "Stock": "Healthy",
        "Shop": "Healthy",
        "Ranker": "Slow",
        "Search": "Slow",
        "Thumbnails": "Growing",
        "Transcoder": "Hanging",
        "Media": "Hanging",
    }
    assert page.each("#attention .badge")[0] == "Failing"
    assert not page.each(".application > .row .good")
    urls = [f"{served.url}/{name}" for name in ("shop", "search", "media")]
    assert page.each("a.url", "one.href") == urls


def test_the_failure_leads_to_its_line_and_to_a_requests_log(page, served):
    page.click("#attention a", "Prices")
    page.wait_for("#title", "shop / Prices Failing")
    page.wait_for("#figures", "Failed 100%")
    page.wait_for("figure:first-child figcaption", "succeeded 0 failed")
    # The line of failures is high in the chart, and no other line is there.
    top_of = "figure:first-child .series.{}"
    assert page.each(top_of.format("bad"), "one.getBBox().y")[0] < 60
    assert page.each(top_of.format("blue"), "one.getBBox().y")[0] > 99

    line = line_of(served, "shop", "The failure")
    page.wait_for("#errors summary", f"shop / Prices at shop.py:{line} in __call__")
    page.click("#errors summary")
    page.screenshot("failure")
    page.click("#errors a[href^='#/requests/']")
    page.wait_for("#log", "KeyError: 'currency'")


def test_the_slowness_leads_to_the_deployment_that_takes_the_time(page):
    page.wait_for("#attention", "running in Ranker")
    page.click("#attention a", "Search")
    page.click("#slowest summary", "running in Ranker")
    page.wait_for("#slowest tbody tr:last-child", "Ranker __call__ Ranker-")
    page.screenshot("slow")


def test_the_leak_leads_to_its_replica(page):
    page.click("#attention a", "Thumbnails-")
    page.wait_for(".trouble", "has grown steadily")
    page.wait_for("figcaption", "Memory")
    assert page.each("figure .series", "one.getBBox().height")[0] > 20
    page.screenshot("leak")


def test_the_hang_leads_to_its_line_by_keyboard_alone(page, served):
    page.wait_for("#attention", "Transcoder-")
    for _ in range(40):
        page.press(TAB)
        if page.focused_text().startswith("Transcoder-"):
            break
    shown = page.text("#attention")
    wait_until(lambda: page.text("#attention") != shown)
    assert page.focused_text().startswith("Transcoder-")
    page.press(ENTER)
    page.wait_for("#stacks", f"held by request {STUCK_REQUEST}")
    assert f'media.py", line {line_of(served, "media", "It blocks")}' in page.text("#stacks")
    page.screenshot("hang")


def test_each_page_has_an_address_and_back_works(page):
    page.click(".application a", "shop")
    page.click("#deployments a", "Stock")
    page.wait_for("#title", "shop / Stock")
    assert page.driver.current_url == page.url + "#/apps/shop/Stock"
    page.driver.refresh()
    page.wait_for("#title", "shop / Stock")
    page.driver.back()
    page.wait_for("#history", "Succeeded")
    page.driver.back()
    page.wait_for("#title", "Overview")
    for address, text in {"apps/shop/x": "shop has no deployment x", "%": "no such page"}.items():
        page.go(f"#/{address}")
        page.wait_for("#page", text)


def test_an_address_opens_in_a_new_tab(page):
    first = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    page.go("#/apps/search")
    page.wait_for("#title", "search")
    page.driver.close()
    page.driver.switch_to.window(first)


@pytest.mark.parametrize(
    ("address", "last_part"),
    [
        ("", "#events li"),
        ("apps/shop", "#slowest summary"),
        ("apps/search/Search", "#slowest summary"),
        ("apps/media/Transcoder/", "#stacks pre"),
        ("errors", "#errors summary"),
        ("requests", "#slowest summary"),
        ("nodes", "#nodes a"),
    ],
)
def test_it_is_legible_in_both_schemes_and_fits_a_phone(page, served, address, last_part):
    name = address.replace("/", "-") or "overview"
    if address.endswith("/"):
        address += served.replicas("Transcoder", "media")[0]["replica_id"]
    page.go(f"#/{address}")
    wait_until(lambda: page.each(last_part))
    page.each("details:first-of-type", "one.open = true")
    for scheme in ("light", "dark"):
        page.set_scheme(scheme)
        assert page.faint_texts() == []
        page.screenshot(f"{name}-{scheme}")
    page.set_size(360, 1400)
    assert page.each("html", "one.scrollWidth") <= [360]
    page.screenshot(f"{name}-phone")
