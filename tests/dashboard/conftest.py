"""A real browser."""

import os
import shutil

import pytest

from tests.support.harness import wait_until

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
QUIET = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1280,1000"
)

# The visible texts whose contrast with what is behind them is below WCAG AA's 4.5 to 1.
FAINT_TEXTS = """
const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
function luminance(layers) {
  for (const colour of layers) {
    context.fillStyle = colour;
    context.fillRect(0, 0, 1, 1);
  }
  const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map((byte) => {
    const value = byte / 255;
    return value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4;
  });
  return 0.2126 * r + 0.7152 * g + 0.0722 * b;
}
const hasText = (one) => [...one.childNodes].some((node) => node.data?.trim());
return [...document.body.querySelectorAll("*")]
  .filter((one) => one.checkVisibility() && hasText(one))
  .filter((one) => {
    const behind = [];
    for (let at = one; at; at = at.parentElement) {
      behind.unshift(getComputedStyle(at).backgroundColor);
    }
    const style = getComputedStyle(one);
    const text = luminance([...behind, one.tagName === "text" ? style.fill : style.color]);
    const ratio = (text + 0.05) / (luminance(behind) + 0.05);
    return Math.max(ratio, 1 / ratio) < 4.5;
  })
  .map((one) => one.textContent);
"""


class Page:
    def __init__(self, driver, instance):
        self.driver = driver
        self.url = f"http://127.0.0.1:{instance.admin_port}/"

    def go(self, address):
        self.driver.get(self.url + address)

    def each(self, selector, expression="one.innerText"):
        """Of the visible elements, in one step, since the page changes every second."""
        script = f"""return [...document.querySelectorAll(arguments[0])]
            .filter((one) => one.checkVisibility()).map((one) => {expression})"""
        return self.driver.execute_script(script, selector)

    def text(self, selector):
        return " ".join(" ".join(self.each(selector)).split())

    def wait_for(self, selector, text):
        try:
            wait_until(lambda: text in self.text(selector), 40, 0.2)
        except AssertionError:
            raise AssertionError(f"no {text!r} in {selector}: {self.text(selector)!r}") from None

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def click(self, selector, text=""):
        """Click the first such element that has the text, once there is one."""

        def found():
            pairs = self.each(selector, "[one, one.innerText]")
            return next((element for element, shown in pairs if text in shown), None)

        wait_until(found, 40, 0.1).click()

    def press(self, *keys):
        self.driver.switch_to.active_element.send_keys(*keys)

    def focused_text(self):
        return self.driver.execute_script("return document.activeElement.textContent")

    def set_scheme(self, scheme):
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    def set_size(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def faint_texts(self):
        return self.driver.execute_script(FAINT_TEXTS)

    def screenshot(self, name):
        """For a person to look at, if MINISERVE_TEST_SCREENSHOTS names a folder."""
        folder = os.environ.get("MINISERVE_TEST_SCREENSHOTS")
        if folder:
            self.driver.save_screenshot(os.path.join(folder, f"{name}.png"))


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
    """The overview of the module's `served` instance."""
    browser.get("about:blank")
    browser.get(served.cli("dashboard", "--no-open").stdout.strip())
    page = Page(browser, served)
    page.set_scheme("light")
    page.set_size(1280, 1000)
    page.wait_for("#connection", "Live")
    yield page
    # Script errors and breaches of the content security policy both land here.
    assert not [line for line in browser.get_log("browser") if line["source"] != "network"]
