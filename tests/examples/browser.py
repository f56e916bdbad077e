"""The cinema's page in a real browser."""

import os
import shutil
from contextlib import contextmanager

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from tests.driving import eventually

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
# Another name for loopback. Browsers deny plain http there what they allow on localhost.
REMOTE_HOST = "cinema.test"


@contextmanager
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in ("headless", "disable-dev-shm-usage", "no-proxy-server", "window-size=1360,900"):
        options.add_argument(f"--{flag}")
    rules = f"MAP {REMOTE_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    options.add_argument(f"--host-resolver-rules={rules}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium has none for root.
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        browser.set_page_load_timeout(60)
        yield browser


class Page:
    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.run(script, selector)

    def wait_for(self, selector, text):
        return eventually(lambda: any(text in each for each in self.texts(selector)), 30)

    def wait_for_exactly(self, selector, *texts):
        eventually(lambda: self.texts(selector) == list(texts), 30)

    def find(self, selector):
        return eventually(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector), 30)[0]

    def seat(self, number):
        return self.find(f"#seats button:nth-child({number})")

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def focus(self, element):
        self.run("arguments[0].focus()", element)

    def focused(self):
        """The focused element's text. Chromium blurs a disabled button only in the next frame."""
        self.browser.execute_async_script("requestAnimationFrame(() => setTimeout(arguments[0]))")
        return self.texts(":focus")

    def select(self, selector, text):
        Select(self.find(selector)).select_by_value(text)

    def choose(self, title):
        self.wait_for("#films a", title)
        self.find("#films").find_element(By.LINK_TEXT, title).click()
        self.wait_for_exactly("#title", title)

    def search_and_choose(self, text, title):
        self.find("#search").send_keys(text)
        self.wait_for_exactly("#films a", title)
        self.choose(title)

    def open(self, url):
        self.browser.get(url)
        self.seat(1)

    @contextmanager
    def more_windows(self, count):
        """This window, then `count` copies of it. They are small, so that they draw quickly."""
        first = self.browser.current_window_handle
        for _ in range(count):
            self.run("open(location.href, '_blank', 'width=200,height=200')")
        eventually(lambda: len(self.browser.window_handles) > count, 30)
        others = set(self.browser.window_handles) - {first}
        try:
            yield first, *others
        finally:
            for window in others:
                self.browser.switch_to.window(window)
                self.browser.close()
            self.browser.switch_to.window(first)

    @contextmanager
    def offline(self):
        self.browser.set_network_conditions(offline=True, latency=0, throughput=-1)
        try:
            yield
        finally:
            self.browser.delete_network_conditions()

    @contextmanager
    def width(self, pixels):
        screen = {"width": pixels, "height": 900, "deviceScaleFactor": 1, "mobile": pixels < 500}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        try:
            yield
        finally:
            self.browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
