import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo

from example_apps.cinema import FILMS
from tests.driving import ask, eventually

ROOT = Path(__file__).parents[2]
PLUGINS = ("-p", "no:cacheprovider", "-p", "no:faker", "-p", "no:langsmith_plugin")


def children(pid):
    listing = Path(f"/proc/{pid}/task/{pid}/children")
    if not listing.exists():
        pytest.skip("this system does not list a process's children")
    return [int(child) for child in listing.read_text().split()]


@pytest.mark.parametrize(
    ("framework", "how"), [("starlette", signal.SIGINT), ("django", signal.SIGTERM)]
)
def test_it_starts_with_no_warning_and_a_signal_leaves_nothing_running(start_demo, framework, how):
    demo = start_demo(framework)
    assert "WARNING" not in demo.log.read_text()
    started = children(demo.process.pid)
    with demo.client.stream("GET", "/screenings/events") as open_page:
        events = open_page.iter_lines()
        assert next(events) == "data: listening"
        assert started and demo.stop(how) == 0
    for pid in started:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert "Traceback" not in demo.log.read_text()


@pytest.mark.parametrize("framework", ["fastapi", "starlette"])
def test_readiness_follows_a_restart_and_a_request_outlasts_it(start_demo, framework):
    get = (client := start_demo(framework).client).get
    assert get("/ready").json()["status"] == "ready"
    with ThreadPoolExecutor() as background:
        restart = background.submit(client.post, "/demo/restart")
        eventually(lambda: get("/ready").status_code == 503)
        assert get("/screenings").status_code == restart.result().status_code == 200
    assert get("/stats").json()["generation"] == 1


def test_running_again_duplicates_nothing_and_leaves_other_data_alone(start_demo, dsn, graph):
    ask(dsn, "CREATE TABLE ticket AS SELECT 'mine' AS owner")
    ask(dsn, "CREATE TABLE auth_user AS SELECT 'manager' AS username")
    cypher = "SET graph_path = moviekb"
    in_graph = make_conninfo(dsn, options="-c graph_path=moviekb")
    if graph:
        ask(dsn, f"{cypher}; CREATE (:person {{name: 'Ada Verne'}})-[:saw]->(:movie {{year: 1}})")
    sizes = set()
    for turn, framework in enumerate(["fastapi", "django", "starlette", "django"]):
        demo = start_demo(framework, dsn)
        assert len(demo.client.get("/screenings").json()) == len(FILMS)
        assert demo.client.post("/screenings/1/seats/1").status_code == (201 if turn < 2 else 409)
        demo.stop()
        if graph:
            sizes.add(ask(in_graph, "MATCH ()-[r]->() RETURN count(r)"))
    assert ask(dsn, "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == 2
    assert ask(dsn, "SELECT count(*) FROM ticket, auth_user") == 1
    if graph:
        assert sizes == {1 + sum(1 + len(film["cast"]) for film in FILMS)}
        mine = "MATCH (n)-[r]->() WHERE n.cinema_demo IS NULL RETURN count(r)"
        assert ask(in_graph, mine) == 1


def test_a_port_in_use_is_explained(start_demo):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        demo = start_demo(port=taken.getsockname()[1], wait=False)
        assert demo.process.wait(60) == 1
    assert "--port 0" in demo.log.read_text()


def test_a_missing_database_is_explained_without_the_password(start_demo, server):
    demo = start_demo(dsn=make_conninfo(server.dsn, dbname="none", password="hunter2"), wait=False)
    assert demo.process.wait(60) == 1
    said = demo.log.read_text()
    assert "does not exist" in said and "hunter2" not in said and "Traceback" not in said


def test_the_django_cinemas_own_tests_pass(dsn, graph):
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *PLUGINS, "example_apps/django_app"],
        cwd=ROOT,
        env={**os.environ, "AGENSGRAPH_DSN": dsn, "CINEMA_GRAPH": graph or ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("skipped" in done.stdout) == (graph is None)
