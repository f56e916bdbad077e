from contextlib import contextmanager
from itertools import combinations

import psycopg
import pytest
from selenium.webdriver import ActionChains, Keys

from agensgraph_pool import NullConnectionPool
from agensgraph_pool.testing import Proxy
from example_apps.cinema import FILMS
from tests.driving import ask, eventually
from tests.examples.browser import CHROMIUM, DRIVER, REMOTE_HOST, Page, chromium

pytestmark = [
    pytest.mark.tooling,
    pytest.mark.skipif(
        not (CHROMIUM and DRIVER), reason="needs the packages chromium and chromium-driver"
    ),
]

SOLD = "#seats [aria-disabled=true]"
MATINEE = "SELECT id FROM cinema_demo.screening WHERE film = 'Matinee'"
HOSTILE = "<img src=x onerror=\"document.title='run'\"></svg><b>Bold & Co</b>"
LABELS = """
    return [...document.querySelectorAll("#graph div > *")].map((label) => ({
        ...label.getBoundingClientRect().toJSON(),
        text: label.textContent,
        font: parseFloat(getComputedStyle(label).fontSize),
        spills: label.scrollWidth > label.clientWidth || label.scrollHeight > label.clientHeight,
    }))
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    yield Page(browser)
    browser.get("about:blank")


@pytest.fixture(scope="module")
def demo(server, start_shared_demo):
    """For what the page does alike on every framework. Its database can be made to hang."""
    dsn = server.create_database()
    with Proxy(dsn) as proxy:
        demo = start_shared_demo("fastapi", proxy.dsn)
        demo.dsn, demo.proxy = dsn, proxy
        yield demo
        demo.stop()
    server.drop_database(dsn)


@pytest.fixture
def matinee(demo):
    """The link to a screening of ten seats that is the test's own."""
    ask(demo.dsn, "INSERT INTO cinema_demo.screening (film, seats) VALUES ('Matinee', 10)")
    yield f"{demo.url}/#film=Matinee"
    ask(demo.dsn, f"DELETE FROM cinema_demo.ticket WHERE screening IN ({MATINEE})")
    ask(demo.dsn, "DELETE FROM cinema_demo.screening WHERE film ~ '^Matinee'")


def sell_matinee_seat(demo, seat):
    ask(demo.dsn, f"INSERT INTO cinema_demo.ticket VALUES (({MATINEE}), %s)", [seat])


@contextmanager
def outage(demo):
    demo.proxy.silence()
    try:
        yield
    finally:
        demo.proxy.resume()


def test_a_seat_is_bought_and_everything_comes_from_the_app(page, cinema):
    page.open(cinema.url)
    page.search_and_choose("low t", "Low Tide")
    page.seat(7).click()
    page.wait_for("#sale", "Seat 7 for Low Tide is yours")
    page.wait_for_exactly(SOLD, "7")
    script = "return performance.getEntriesByType('resource').map(entry => entry.name)"
    assert all(url.startswith(cinema.url) for url in page.run(script))
    assert not page.find("#restart").is_displayed()
    assert cinema.client.get("/ping").json() == {"database": "up"}


def test_seats_that_others_buy_or_give_up_change_live(page, cinema):
    page.open(cinema.url)
    page.choose("Eleven Bicycles")
    [screening] = [s for s in cinema.client.get("/screenings").json() if "Eleven" in s["film"]]
    assert cinema.client.post(f"/screenings/{screening['id']}/seats/5").status_code == 201
    page.wait_for_exactly(SOLD, "5")
    table = "_django.tickets_ticket" if cinema.framework == "django" else ".ticket"
    # Nobody listens for a moment, so the page has to be told that it missed something.
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    refund = f"DELETE FROM cinema_demo{table} WHERE seat = 5"
    with psycopg.connect(cinema.dsn, autocommit=True) as conn:
        conn.execute(f"SELECT pg_terminate_backend(pid) FROM {others}; {refund}")
    page.wait_for_exactly(SOLD)


@pytest.mark.parametrize(("seat", "resold"), [(11, False), (12, True)])
def test_a_seat_that_was_taken_back_is_no_longer_called_yours(page, cinema, seat, resold):
    page.open(f"{cinema.url}/#film=Paper+Comets")
    page.seat(seat).click()
    page.wait_for_exactly("#sale", f"Seat {seat} for Paper Comets is yours.")
    django = cinema.framework == "django"
    table = "cinema_demo_django.tickets_ticket" if django else "cinema_demo.ticket"
    columns = "screening_id, seat" if django else "screening, seat"
    with psycopg.connect(cinema.dsn) as conn:  # One transaction: the page never sees the seat free.
        refund = f"DELETE FROM {table} WHERE seat = %s RETURNING {columns}"
        ticket = conn.execute(refund, [seat]).fetchone()
        if resold:
            conn.execute(f"INSERT INTO {table} ({columns}) VALUES (%s, %s)", ticket)
    page.wait_for_exactly("#sale", f"Seat {seat} for Paper Comets is no longer yours.")
    assert page.texts(SOLD) == [str(seat)] * resold


def test_a_seat_that_was_missed_is_called_sold_only_while_it_is(page, demo, matinee):
    page.open(matinee)
    with psycopg.connect(demo.dsn) as rival:
        rival.execute(f"INSERT INTO cinema_demo.ticket VALUES (({MATINEE}), 1)")
        page.seat(1).click()
        page.wait_for_exactly("#sale", "Buying seat 1 for Matinee…")
    page.wait_for_exactly("#sale", "Seat 1 for Matinee went to someone else.")
    ask(demo.dsn, f"DELETE FROM cinema_demo.ticket WHERE screening IN ({MATINEE})")
    page.wait_for_exactly("#sale", "Seat 1 for Matinee was not bought.")


def test_on_a_phone_enter_opens_the_film_and_its_name_stands_over_the_seats(page, demo):
    with page.width(390):
        page.open(demo.url)
        with outage(demo):  # Enter comes before the search has its answer.
            page.find("#search").send_keys("bicyc", Keys.ENTER)
        page.wait_for_exactly("#title:focus, #showing", "Eleven Bicycles", "Eleven Bicycles")
        assert page.find("#tickets").accessible_name.endswith("Eleven Bicycles")
        assert 0 < page.seat(24).rect["y"] - page.find("#showing").rect["y"] < 300
        page.find("#search").send_keys(Keys.ENTER)  # The film is open already.
        assert page.texts("#title:focus") == ["Eleven Bicycles"]


def test_enter_opens_nothing_when_no_film_matches(page, matinee):
    page.open(matinee)
    page.find("#search").send_keys("tidex", Keys.ENTER)
    page.wait_for_exactly("#films li", "No film matches.")
    page.press(Keys.BACKSPACE)
    page.wait_for_exactly("#films li", "Low Tide")
    assert page.texts("#title, #search:focus") == ["", "Matinee"]


def test_a_tab_is_named_after_its_film(page, demo):
    page.open(demo.url)
    assert page.browser.title == "A Map of Small Rooms · The Pool Cinema"
    page.choose("Low Tide")
    assert page.browser.title == "Low Tide · The Pool Cinema"
    page.browser.back()
    eventually(lambda: page.browser.title.startswith("A Map of Small Rooms"), 30)


@pytest.fixture
def twenty_films(cinema):
    """They lead from Link 0 to Link 20, and to nobody else."""
    chain = "".join(
        f"-[:acted_in]->(:movie {{title: 'Part {n}'}})<-[:acted_in]-(:person {{name: 'Link {n}'}})"
        for n in range(1, 21)
    )
    with NullConnectionPool(cinema.dsn, graph="moviekb") as pool:
        pool.execute_query(f"CREATE (:person {{name: 'Link 0'}}){chain}")
        yield
        pool.execute_query("MATCH (p:person)-[]->(m) WHERE p.name =~ '^Link' DETACH DELETE p, m")


@pytest.mark.cypher
def test_people_twenty_films_apart_are_joined(page, cinema, twenty_films):
    page.open(cinema.url)
    page.find("#end option")
    page.select("#end", "Link 20")
    page.wait_for_exactly("#path-note", "No path joins these two.")
    page.select("#start", "Link 0")
    page.wait_for_exactly("#path .movie", *(f"Part {n}" for n in range(1, 21)))
    assert page.texts("#path-note") == [""]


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
    assert page.texts("#title, #tagline, #showing") == [HOSTILE] * 3
    assert {HOSTILE, "Ada Verne", "Low Tide"} < set(page.texts("#graph div > *"))
    assert (page.texts("img, b"), page.browser.title) == ([], f"{HOSTILE} · The Pool Cinema")
    assert page.texts("#sale") == ["This film is not showing."]


@pytest.mark.cypher
@pytest.mark.parametrize("width", [390, 901, 1280])
def test_every_name_of_every_film_can_be_read_and_every_film_tapped(page, demo, width):
    with page.width(width):
        page.open(demo.url)
        for film in FILMS:
            page.run("location.hash = new URLSearchParams({film: arguments[0]})", film["title"])
            page.wait_for_exactly("#graph .movie", film["title"])
            centre, *labels = page.run(LABELS)
            assert {film["director"], *film["cast"]} < {label["text"] for label in labels}
            assert centre["font"] == (14 if width > 390 else 0)
            for label in labels:
                assert label["font"] >= 14 and not label["spills"], label
                assert min(label["width"], label["height"]) >= 44, label
                assert label["left"] >= 0 and label["right"] <= width, label
            for a, b in combinations([centre, *labels], 2):
                assert a["right"] <= b["left"] or a["bottom"] <= b["top"], (a, b)
            assert page.run("return document.documentElement.scrollWidth") <= width


@pytest.mark.cypher
def test_the_keyboard_goes_from_film_to_film(page, demo):
    page.open(demo.url)
    page.search_and_choose("tide ", "Low Tide")
    for _ in range(2):
        neighbour = page.find("#graph a").text
        page.press(Keys.TAB, Keys.ENTER)
        page.wait_for_exactly("#graph .movie", neighbour)


def test_a_seat_keeps_the_focus_whoever_buys_it(page, demo, matinee):
    page.open(matinee)
    page.focus(page.seat(1))
    for seat, key in [("1", Keys.ENTER), ("2", Keys.SPACE)]:
        page.press(key, key)  # The second press buys nothing.
        page.wait_for_exactly("#sale", f"Seat {seat} for Matinee is yours.")
        assert page.focused() == [seat]
        page.press(Keys.TAB)
    sell_matinee_seat(demo, 3)
    page.wait_for_exactly(SOLD, "1", "2", "3")
    assert page.focused() == ["3"]
    page.press(Keys.ENTER)
    assert page.texts("#sale") == ["Seat 2 for Matinee is yours."]


def test_the_focus_survives_changes_to_the_hall_and_the_programme(page, demo, matinee):
    page.open(matinee)
    page.focus(page.seat(5))
    for seats, focused in [(8, "5"), (4, "Matinee")]:  # With its seat gone, it goes to the title.
        ask(demo.dsn, f"UPDATE cinema_demo.screening SET seats = {seats} WHERE film = 'Matinee'")
        page.wait_for_exactly("#seats button:last-child", str(seats))
        assert page.focused() == [focused]
    page.focus(page.find("#films [aria-current=true]"))
    ask(demo.dsn, "INSERT INTO cinema_demo.screening (film, seats) VALUES ('Matinee II', 4)")
    page.wait_for("#films a", "Matinee II")
    assert page.focused() == page.texts("#films :focus") == ["Matinee"]


def test_the_focus_survives_opening_another_film(page, matinee):
    page.open(matinee)
    page.focus(page.find("#films a[href*=Tide]"))
    page.press(Keys.ENTER)
    page.wait_for_exactly("#title:focus", "Low Tide")
    page.focus(page.seat(4))
    page.run("history.back()")
    page.wait_for_exactly("#title", "Matinee")
    assert page.focused() == ["4"]


def test_seven_windows_stay_live_even_when_the_first_leaves(page, demo, matinee):
    page.open(matinee.replace("127.0.0.1", REMOTE_HOST))
    assert not page.run("return isSecureContext")
    with page.more_windows(6) as (first, *others):
        for window in [*others, first]:
            page.browser.switch_to.window(window)
            page.seat(1)
            assert not page.run("return document.hidden")
        page.seat(1).click()
        for window in [*others, first]:
            page.browser.switch_to.window(window)
            page.wait_for_exactly(SOLD, "1")
        page.browser.get("about:blank")  # This window had the feed.
        sell_matinee_seat(demo, 2)
        for window in others:
            page.browser.switch_to.window(window)
            page.wait_for_exactly(SOLD, "1", "2")


def test_a_double_click_buys_once_and_the_film_survives_a_reload_and_back(page, demo):
    page.open(demo.url)
    page.choose("Paper Comets")
    with outage(demo):
        ActionChains(page.browser).double_click(page.seat(9)).perform()
        page.seat(10).click()
    both = "Seat 9 for Paper Comets is yours. Seat 10 for Paper Comets is yours."
    page.wait_for_exactly("#sale", both)
    page.browser.refresh()
    page.wait_for_exactly(SOLD, "9", "10")
    assert page.texts("#title") == ["Paper Comets"]
    page.choose("Eleven Bicycles")
    page.wait_for_exactly(SOLD)
    page.browser.back()
    page.wait_for_exactly("#title, #films [aria-current=true]", "Paper Comets", "Paper Comets")


@pytest.mark.cypher
@pytest.mark.parametrize("link", ["film=Nothing", "film=Gone&id=3.1", "film=Gone&id=3.999"])
def test_a_link_to_no_film_says_so(page, demo, link):
    page.browser.get(f"{demo.url}/#{link}")
    page.wait_for_exactly("#tagline", "There is no such film.")
    assert page.texts("#graph *") == []


@pytest.mark.cypher
@pytest.mark.parametrize("stale", ["3.999", "3.2", "4.1", "99999999.1", "..", "tide"])
def test_a_link_with_a_stale_id_opens_the_film_of_its_title(page, demo, stale):
    page.browser.get(f"{demo.url}/#film=Low+Tide&id={stale}")
    page.wait_for_exactly("#films [aria-current=true], #graph .movie", "Low Tide", "Low Tide")
    page.wait_for("#tagline", FILMS[0]["tagline"])
    assert page.browser.current_url == page.find("#films [aria-current=true]").get_property("href")


def test_a_page_that_was_left_keeps_none_of_the_browsers_six_connections(page, demo):
    page.open(demo.url)
    page.run("""
        window.closes = 0;
        const close = EventSource.prototype.close;
        EventSource.prototype.close = function () { closes++; close.call(this); };
    """)
    page.browser.get(f"{demo.url}/stats")
    page.browser.back()  # The browser has kept the page, frozen.
    assert page.run("return closes") > 0
    ask(demo.dsn, "INSERT INTO cinema_demo.ticket SELECT id, 24 FROM cinema_demo.screening")
    page.wait_for_exactly(SOLD, "24")
    ask(demo.dsn, "DELETE FROM cinema_demo.ticket WHERE seat = 24")
    page.wait_for_exactly(SOLD)


def test_a_confirmation_stays_with_its_film(page, demo):
    page.open(demo.url)
    page.choose("The Salt Orchard")
    with outage(demo):
        page.seat(3).click()
        page.choose("Low Tide")
    script = "return performance.getEntriesByType('resource').some(e => e.name.includes('seats/3'))"
    eventually(lambda: page.run(script), 30)
    assert page.texts(f"#sale, {SOLD}") == [""]
    page.choose("The Salt Orchard")
    page.wait_for_exactly("#sale", "Seat 3 for The Salt Orchard is yours.")


@pytest.mark.cypher
def test_late_answers_give_way_to_what_is_on_screen(page, demo):
    page.open(demo.url)
    page.find("#path span")
    with outage(demo):
        for title, end in [("Low Tide", "Lark Emberlin"), ("Paper Comets", "Bo Lindqvarn")]:
            page.choose(title)
            page.select("#end", end)
        assert page.texts("#graph *, #path *") == []
    page.wait_for_exactly("#path span", "Ada Verne", "Low Tide", "Bo Lindqvarn")
    page.wait_for_exactly("#graph .movie", "Paper Comets")


def test_a_page_opened_in_a_long_outage_says_so_and_fills_in_afterwards(page, demo, graph):
    with outage(demo):
        page.browser.get(demo.url)
        page.wait_for("#outage", "Waiting for the database")
        page.wait_for("#seats-note", "Trying again")  # The request's deadline has passed.
    page.wait_for("#films a", "Low Tide")
    page.seat(24)
    if graph:
        page.find("#graph a")
        page.find("#path span")
    page.wait_for_exactly("#outage, #films-note, #seats-note", "", "", "")


@pytest.mark.cypher
def test_offline_the_page_says_so_and_catches_up(page, demo):
    page.open(demo.url)
    page.find("#graph a")
    with page.offline():
        page.choose("Low Tide")
        page.wait_for("#tagline", "cannot be reached")
        assert page.texts("#graph *") == []
        page.seat(1).click()
        page.wait_for("#sale", "Seat 1 for Low Tide may or may not be yours")
        page.find("#search").send_keys("y\N{RIGHT SINGLE QUOTATION MARK}s")
        page.wait_for("#films-note", "cannot be reached")
        page.wait_for("#outage", "cannot be reached")
        assert page.texts("#films li") == []
    page.wait_for_exactly("#films li", "The Understudy's Understudy")
    page.wait_for_exactly("#title, #graph .movie", "Low Tide", "Low Tide")
    page.wait_for_exactly("#sale", "Seat 1 for Low Tide was not bought.")
    eventually(lambda: "cannot be reached" not in page.find("body").text, 30)


def test_a_sale_whose_answer_is_lost_is_confirmed_afterwards(page, matinee):
    page.open(matinee)
    page.run("""
        const send = fetch;
        window.fetch = (path, options) => send(path, options).then((response) =>
            options.method === "POST" ? Promise.reject(new TypeError("lost")) : response);
    """)
    page.seat(1).click()
    page.wait_for_exactly("#sale", "Seat 1 for Matinee is yours.")


def test_a_screening_whose_film_is_not_in_the_graph_stays_on_the_page(page, demo, graph):
    ask(demo.dsn, "UPDATE cinema_demo.screening SET film = 'It''s New' WHERE film ~ '^Static'")
    page.open(demo.url)
    page.search_and_choose(" it\N{RIGHT SINGLE QUOTATION MARK}s ", "It's New")
    page.seat(2).click()
    page.wait_for_exactly("#sale", "Seat 2 for It's New is yours.")
    if graph:
        page.wait_for_exactly("#tagline", "No cast or director is listed for this film.")
        ask(demo.dsn, "UPDATE cinema_demo.screening SET film = 'Gone By' WHERE film ~ '^It'")
        page.wait_for_exactly("#tagline", "There is no such film.")


@pytest.mark.parametrize("framework", ["fastapi", "django"])
def test_the_figures_move_while_the_database_restarts(page, start_demo, framework):
    demo = start_demo(framework)
    generation = demo.client.get("/stats").json()["generation"]
    page.open(demo.url)
    page.wait_for("#generation", str(generation))
    page.find("#restart:not([hidden])").click()
    eventually(lambda: page.texts("#connections_errors") != ["0"], 30)
    page.wait_for("#generation", str(generation + 1))
    assert page.texts("#restart:focus")
    page.seat(1).click()
    page.wait_for("#sale", "Seat 1 for A Map of Small Rooms is yours")
