"""Under real servers."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.django_backend.web import each_server, run, serving
from tests.driving import ask, backends, eventually

SLEEP = "SELECT pg_sleep(20)"
SELL = "INSERT INTO box_ticket VALUES (DEFAULT, 1, '{}', '{}', now())"
DIE = "SELECT pg_terminate_backend(pg_backend_pid())"
CONFLICT = "DO $$ BEGIN RAISE serialization_failure; END $$"
ENGINE_ALONE = {"MIDDLEWARE": [], "INSTALLED_APPS": []}


@each_server
def test_with_the_engine_alone_a_request_is_one_borrow_with_one_deadline(project, name):
    project.options |= {"deadline": 1, "pool": {"min_size": 1, "max_size": 1}}
    project.settings = ENGINE_ALONE
    with serving(project, name) as client:
        for view in ("/run", "/run_async"):
            assert run(client, *["SELECT pg_sleep(0.4)"] * 4, view=view).status_code == 500
            assert run(client, "SELECT pg_sleep(1.2)", view=view, deadline=20).status_code == 200
        assert client.get("/same_borrow").json() == ["awaited"]
        assert run(client, "SELECT current_setting('app.mark', true)").json() in ([[""]], [[None]])


def test_the_first_request_has_its_deadline_though_it_loads_the_backend(project):
    project.settings = ENGINE_ALONE
    project.python("first_request.py")


@each_server
def test_uploads_and_streams_outlast_the_deadline(project, name):
    def slowly():
        for _ in range(4):
            yield b"x"
            time.sleep(0.4)

    project.options["deadline"] = 1
    project.settings = ENGINE_ALONE
    with serving(project, name) as client:
        client.get("/run")
        upload = client.post("/upload", content=slowly(), headers={"Content-Length": "4"})
        assert upload.json() == [[4]]
        assert client.get("/export").text == client.get("/export_async").text == "....."
        with pytest.raises(httpx.RemoteProtocolError):
            client.get("/export", params={"q": SLEEP}).raise_for_status()


@each_server
def test_the_middleware_answers_503_only_where_a_retry_is_safe(migrated, name):
    migrated.options["deadline"] = 1
    with serving(migrated, name) as client:
        for late in (run(client, SLEEP), run(client, SLEEP, view="/run_async")):
            assert (late.status_code, "pg_sleep" in late.text) == (504, False)
        assert run(client, before=SLEEP).status_code == 504
        assert run(client, "SELECT 1 / 0").status_code == 500
        unsafe = run(client, SELL, DIE)
        assert (unsafe.status_code, "may have been saved" in unsafe.text) == (500, True)


@each_server
def test_a_write_in_an_earlier_middleware_or_another_thread_invites_no_retry(migrated, name):
    migrated.settings["MIDDLEWARE"] = [
        "box.views.querying_middleware",
        "agensgraph_django.middleware.PoolMiddleware",
    ]
    with serving(migrated, name) as client:
        assert run(client, CONFLICT, before=SELL).status_code == 500
        assert run(client, CONFLICT, view="/aside", aside=SELL).status_code == 500
        assert run(client, CONFLICT, view="/aside", aside="SELECT 1").status_code == 503


@pytest.mark.cypher
@pytest.mark.parametrize("settings", [{}, ENGINE_ALONE], ids=["middleware", "engine alone"])
def test_the_graph_and_deadline_of_an_async_client_request_end_with_it(migrated, settings):
    migrated.settings = settings | {"INSTALLED_APPS": ["box"]}
    migrated.run_scenario()


def test_an_atomic_request_that_loses_its_connection_may_be_retried(migrated):
    migrated.database = {"ATOMIC_REQUESTS": True}
    with serving(migrated, "gunicorn") as client:
        lost = run(client, SELL, DIE)
        assert (lost.status_code, lost.headers["Retry-After"]) == (503, "1")
        assert run(client, SELL).status_code == 200
    assert ask(migrated.dsn, "SELECT count(*) FROM box_ticket") == 1


@each_server
def test_a_busy_pool_answers_503_and_logs_the_route_that_holds_it(project, name, tmp_path):
    project.options |= {"deadline": 0.5, "pool": {"min_size": 1, "max_size": 1}}
    with (
        (tmp_path / "log").open("w") as log,
        serving(project, name, stderr=log) as client,
        ThreadPoolExecutor() as threads,
    ):
        held = threads.submit(client.get, "/hold/4")
        eventually(lambda: run(client, "SELECT 1").status_code == 503, 30)
        assert held.result().status_code == 200
    assert "GET /hold/<int:seconds> for" in (tmp_path / "log").read_text()


@each_server
def test_a_restart_between_two_requests_fails_neither(restartable, own_server, name):
    with serving(restartable, name) as client, ThreadPoolExecutor(4) as threads:
        for _ in range(2):
            answers = threads.map(lambda n: run(client, f"SELECT {n}").json(), range(16))
            assert list(answers) == [[[n]] for n in range(16)]
            own_server.restart()


@each_server
def test_an_error_page_that_queries_gives_its_connection_back(project, name):
    project.options |= {"deadline": 5, "pool": {"min_size": 1, "max_size": 1}}
    with serving(project, name) as client:
        assert client.get("/nowhere").json() == [[404]]
        assert run(client, "SELECT 1").json() == [[1]]


def test_a_client_that_hangs_up_on_an_async_view_loses_no_slot(project):
    project.options["pool"] = {"min_size": 1, "max_size": 1}
    with serving(project, "uvicorn") as client:
        client.get("/run")
        with pytest.raises(httpx.ReadTimeout):
            client.get("/run_async", params={"q": "SELECT pg_sleep(1)"}, timeout=0.3)
        assert run(client, "SELECT 1").json() == [[1]]
        eventually(lambda: backends(project.dsn, "state <> 'idle'") == 0)


@each_server
def test_when_every_holder_borrows_again_one_fails_at_once(project, name, tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        serving(project, name, stderr=log) as client,
        ThreadPoolExecutor(16) as threads,
    ):
        answers = list(threads.map(client.get, ["/borrow_again"] * 16))
    assert sorted(answer.status_code for answer in answers) == [200] * 15 + [503]
    assert max(answer.elapsed.total_seconds() for answer in answers) < 20
    assert "GET /borrow_again for" in (tmp_path / "log").read_text()


def test_a_cancelled_asgi_request_ends_its_view_and_returns_its_connection(project):
    project.options |= {"deadline": 5, "pool": {"min_size": 1, "max_size": 1}}
    project.run_scenario()


@pytest.mark.parametrize("by", ["asyncio", "anyio"])
@pytest.mark.parametrize("when", ["waiting", "holding", "in a transaction"])
def test_a_request_that_is_cancelled_in_a_sync_view_loses_no_slot(project, by, when):
    project.options |= {"deadline": 5, "pool": {"min_size": 1, "max_size": 1}}
    project.run_scenario(by=by, when=when)


def test_the_test_client_reads_many_streams(project):
    project.run_scenario()
