import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from agensgraph_pool import NullConnectionPool
from tests.driving import eventually

CHROMIUM, DRIVER = shutil.which("chromium"), shutil.which("chromedriver")
pytestmark = pytest.mark.skipif(
    not (CHROMIUM and DRIVER), reason="needs the packages chromium and chromium-driver"
)

HOSTILE = "<img src=x onerror=\"document.title='run'\"></svg><b>Bold & Co</b>"


class Page:
    def __init__(self, browser):
        self.browser = browser

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, text):
        return eventually(lambda: any(text in each for each in self.texts(selector)), 30)

    def find(self, selector):
        return eventually(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector), 30)[0]

    def search_and_choose(self, text, title):
        self.wait_for("#films button", title)
        self.find("#search").send_keys(text)
        eventually(lambda: self.texts("#films button") == [title], 30)
        self.find("#films button").click()


@pytest.fixture(scope="module")
def page():
    options = webdriver.ChromeOptions()
    options.binary_location = CHROMIUM
    for flag in ("headless", "disable-dev-shm-usage", "no-proxy-server", "window-size=1360,900"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # Chromium has none for root.
    with webdriver.Chrome(options, webdriver.ChromeService(DRIVER)) as browser:
        yield Page(browser)


def test_a_seat_is_bought_and_everything_comes_from_the_app(page, cinema):
    page.browser.get(cinema.url)
    page.search_and_choose("low t", "Low Tide")
    page.find("#seats button:nth-child(7)").click()
    page.wait_for("#sale", "Seat 7 is yours")
    eventually(lambda: page.texts("#seats button:disabled") == ["7"])
    script = "return performance.getEntriesByType('resource').map(entry => entry.name)"
    assert all(url.startswith(cinema.url) for url in page.browser.execute_script(script))
    assert not page.find("#restart").is_displayed()


@pytest.mark.cypher
def test_a_title_that_is_html_is_shown_and_drawn_as_text(page, cinema):
    with NullConnectionPool(cinema.dsn, graph="moviekb") as pool:
        pool.execute_query(
            "MATCH (ada:person {name: 'Ada Verne'}) CREATE (ada)-[:acted_in]->"
            "(:movie {title: %(html)s, tagline: %(html)s})<-[:directed]-(:person {name: %(html)s})",
            {"html": HOSTILE},
        )
    page.browser.get(cinema.url)
    page.search_and_choose("<b>bold", HOSTILE)
    page.wait_for("#graph .person", HOSTILE)
    page.wait_for("#path", HOSTILE)
    assert page.texts("#title") == page.texts("#tagline") == [HOSTILE]
    assert {HOSTILE, "Ada Verne", "Low Tide"} < set(page.texts("#graph text"))
    assert (page.texts("img, b"), page.browser.title) == ([], "The Pool Cinema")


@pytest.mark.parametrize("framework", ["fastapi", "django"])
def test_the_figures_move_while_the_database_restarts(page, start_demo, framework):
    demo = start_demo(framework)
    generation = demo.client.get("/stats").json()["generation"]
    page.browser.get(demo.url)
    page.wait_for("#generation", str(generation))
    page.find("#restart:not([hidden])").click()
    eventually(lambda: page.texts("#connections_errors") != ["0"], 30)
    page.wait_for("#generation", str(generation + 1))
    page.find("#seats button").click()
    page.wait_for("#sale", "Seat 1 is yours")
