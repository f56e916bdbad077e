import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from uuid import uuid4

import pytest

from agensgraph_pool import NullConnectionPool
from example_apps.cinema import FILMS, SEATS
from tests.driving import ask

EVENTS = "/screenings/events"


def screening(cinema, film, **params):
    screenings = cinema.client.get("/screenings", params=params).json()
    return next(each for each in screenings if each["film"] == film)


@pytest.mark.cypher
def test_a_film_is_found_with_its_neighbours(cinema):
    [film] = cinema.client.get("/films", params={"q": "LOW t"}).json()
    records = cinema.client.get(f"/films/{film['id']}").json()["records"]
    credits = {(credit["label"], person["properties"]["name"]) for _, credit, person, _ in records}
    assert credits == {("directed", FILMS[0]["director"])} | {
        ("acted_in", name) for name in FILMS[0]["cast"]
    }
    people = {name for _, name in credits}
    assert {other["properties"]["title"] for *_, other in records} == {
        each["title"] for each in FILMS[1:] if people & {each["director"], *each["cast"]}
    }


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("end", "edges"), [("Ada Verne", 0), ("Bo Lindqvarn", 2), ("Lark Emberlin", 6)]
)
def test_the_path_between_two_actors_is_a_shortest_one(cinema, end, edges):
    path = cinema.client.get("/path", params={"start": "Ada Verne", "end": end}).json()
    names = [vertex["properties"].get("name") for vertex in path["vertices"]]
    assert (names[0], names[-1], len(path["edges"])) == ("Ada Verne", end, edges)


@pytest.mark.cypher
def test_odd_questions_get_plain_answers(cinema):
    get = cinema.client.get
    assert get("/films", params={"q": "') DETACH DELETE film //%s"}).json() == []
    assert get("/films?q=%00").status_code == 400
    assert get("/films/999.1").status_code == 404
    assert get("/films/tide").status_code in (404, 422)
    assert get("/films", params={"q": r"t.*[e\(?x){"}).json() == []


@pytest.mark.cypher
@pytest.mark.parametrize(
    ("typed", "title"),
    [
        ("tide ", "Low Tide"),
        (" low\N{NO-BREAK SPACE} TIDE\t", "Low Tide"),
        ("understudy\N{RIGHT SINGLE QUOTATION MARK}s", "The Understudy's Understudy"),
        ("winter postponed", "Winter, Postponed"),
        ('"paper-comets"', "Paper Comets"),
    ],
)
def test_a_title_is_found_as_people_type_it(cinema, typed, title):
    [film] = cinema.client.get("/films", params={"q": typed}).json()
    assert film["properties"]["title"] == title


@pytest.mark.cypher
def test_a_whole_title_comes_before_the_many_that_contain_it(cinema):
    with NullConnectionPool(cinema.dsn, graph="moviekb") as pool:
        titles = ["Zoo", *(f"A Zoo {n}" for n in range(60))]
        pool.execute_query("UNWIND %s AS title CREATE (:movie {title: title})", [titles])
    found = [film["properties"]["title"] for film in cinema.client.get("/films?q=zoo").json()]
    assert (found[:2], len(found)) == (["Zoo", "A Zoo 0"], 50)


@pytest.mark.cypher
def test_a_misspelt_person_is_told_from_one_with_no_path(cinema):
    def path(start, end):
        return cinema.client.get("/path", params={"start": start, "end": end})

    loner, namesake = "Zoë O\N{RIGHT SINGLE QUOTATION MARK}Dell", "Zoë O-Dell"
    with NullConnectionPool(cinema.dsn, graph="moviekb") as pool:
        for name in (loner, namesake, 7):
            pool.execute_query("CREATE (:person {name: %s})", [name])
    for start, end, detail in [
        ("Ada Vern", "Ada Verne", "There is no such person to start with."),
        ("Ada Verne", "", "There is no such person to end with."),
        ("ada verne ", "Zoe\N{COMBINING DIAERESIS} O'Dell", "No path joins these two."),
    ]:
        answer = path(start, end)
        assert (answer.status_code, answer.json()) == (404, {"detail": detail})
    for name in (loner, namesake):
        assert path(name, name).json()["vertices"][0]["properties"] == {"name": name}


def test_openapi_declares_the_refusals(cinema):
    if cinema.framework != "fastapi":
        assert cinema.client.get("/openapi.json").status_code == 404
        return
    paths = cinema.client.get("/openapi.json").json()["paths"]
    assert {"404", "409"} < set(paths["/screenings/{screening}/seats/{seat}"]["post"]["responses"])
    for route in ("/films/{film}", "/path"):
        assert "Problem" in str(paths[route]["get"]["responses"]["404"]["content"])


def test_graph_routes_answer_501_only_on_plain_postgresql(cinema, server):
    for route in ("/films", "/films/3.1", "/people", "/path?start=Ada+Verne&end=Ada+Verne"):
        response = cinema.client.get(route)
        assert response.status_code == (200 if server.has_cypher else 501)
        assert ("need AgensGraph" in response.text) != server.has_cypher


def test_the_last_seat_sells_exactly_once_to_200_buyers(cinema):
    seats = f"/screenings/{screening(cinema, 'Paper Comets')['id']}/seats"
    for seat in range(1, SEATS):
        assert cinema.client.post(f"{seats}/{seat}").status_code == 201
    together = threading.Barrier(200)

    def buy(_):
        together.wait()
        # On a busy machine the pool turns some away, and says that they may try again.
        while (answer := cinema.client.post(f"{seats}/{SEATS}")).status_code == 503:
            time.sleep(int(answer.headers["Retry-After"]))
        return answer.status_code

    with ThreadPoolExecutor(200) as buyers:
        assert Counter(buyers.map(buy, range(200))) == {201: 1, 409: 199}
    assert screening(cinema, "Paper Comets")["sold"] == list(range(1, SEATS + 1))


def test_more_open_pages_than_connections_all_hear_of_a_sale(cinema):
    with ExitStack() as stack:
        pages = [
            filter(None, stack.enter_context(cinema.client.stream("GET", EVENTS)).iter_lines())
            for _ in range(12)
        ]
        assert {next(page) for page in pages} == {"data: listening"}
        seat = f"/screenings/{screening(cinema, 'Low Tide')['id']}/seats/1"
        assert cinema.client.post(seat).status_code == 201
        assert {next(page) for page in pages} == {"data: changed"}


def test_a_seat_is_yours_only_to_its_buyer(cinema):
    film, buyer = "Eleven Bicycles", {"buyer": uuid4().hex}
    seats = f"/screenings/{screening(cinema, film)['id']}/seats"
    assert cinema.client.post(f"{seats}/1").status_code == 201
    assert cinema.client.post(f"{seats}/2", params=buyer).status_code == 201
    assert cinema.client.post(f"{seats}/3?buyer=me").status_code in (400, 422)
    for asker, yours in [(buyer, [2]), ({"buyer": uuid4().hex}, []), ({}, [])]:
        seen = screening(cinema, film, **asker)
        assert (seen["sold"], seen["yours"]) == ([1, 2], yours)


def test_a_seat_that_does_not_exist_is_not_sold(cinema):
    for screening_id, seat in [(1, 0), (1, SEATS + 1), (1, 10**30), (999, 1), (10**30, 1)]:
        assert cinema.client.post(f"/screenings/{screening_id}/seats/{seat}").status_code == 404


@pytest.mark.parametrize("framework", ["fastapi", "starlette"])
def test_a_failed_login_is_recorded_though_its_request_is_refused(start_demo, dsn, framework):
    cinema = start_demo(framework, dsn)
    for name, password in [("manager", "é"), ("visitor", cinema.password)]:
        login = {"name": name, "password": password}
        assert cinema.client.post("/login", json=login).status_code == 401
    assert ask(dsn, "SELECT count(*) FROM cinema_demo.failed_login") == 2
    assert cinema.client.post("/login", json={"name": 1}).status_code == 422
    for broken in (r'{"name": "\ud800", "password": ""}', r'{"name": "", "password": "\ud800"}'):
        headers = {"content-type": "application/json"}
        assert cinema.client.post("/login", content=broken, headers=headers).is_client_error
    login = {"name": "manager", "password": cinema.password}
    assert cinema.client.post("/login", json=login).json() == {"failed_logins": 2}


def test_a_database_that_is_not_the_demos_own_is_not_restarted(cinema):
    started = ask(cinema.dsn, "SELECT pg_postmaster_start_time()")
    assert cinema.client.post("/demo/restart").status_code == 403
    assert ask(cinema.dsn, "SELECT pg_postmaster_start_time()") == started


def test_the_manager_logs_in_to_djangos_admin(start_demo, dsn):
    cinema = start_demo("django", dsn)
    form = {"username": "manager", "password": cinema.password, "next": "/admin/"}
    assert "Tickets" in cinema.client.post("/admin/login/", data=form, follow_redirects=True).text
    assert cinema.client.get("/static/admin/css/base.css").status_code == 200
