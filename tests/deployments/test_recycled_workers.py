"""gunicorn ends for good when a worker fails to boot, so only a wrong setting may fail one."""

import signal

import pytest
from psycopg.conninfo import make_conninfo

from tests.deployments.serving import gunicorn
from tests.driving import PROGRAMS, eventually

ASGI = "-k uvicorn_worker.UvicornWorker"

each_app = pytest.mark.parametrize(
    "app",
    ["web_apps:on_flask()", f"{ASGI} web_apps:on_fastapi()", f"{ASGI} web_apps:on_starlette()"],
    ids=["flask", "fastapi", "starlette"],
)


@each_app
def test_a_worker_starts_while_the_database_is_down(own_server, app, tmp_path):
    log = tmp_path / "log"
    with gunicorn(app, PROGRAMS, own_server.dsn, log) as (client, master):
        eventually(lambda: client.get("/").status_code == 200, 60)
        own_server.stop()
        master.send_signal(signal.SIGHUP)  # It starts a new worker, and ends the old one.
        eventually(lambda: "starts without" in (text := log.read_text()) and _has_left(text), 60)
        answer = client.get("/")
        assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
        if ASGI in app:
            assert client.get("/ready").json()["status"] == "down"
        own_server.start()
        eventually(lambda: client.get("/").text.strip() == "[1]", 60)
    assert master.returncode == 0


def _has_left(log):
    """Whether the old worker has. uvicorn's and gunicorn's own say so in different words."""
    return "Worker exiting" in log or "Finished server process" in log


@each_app
def test_a_wrong_database_stops_the_server(server, app, tmp_path):
    log = tmp_path / "log"
    with gunicorn(app, PROGRAMS, make_conninfo(server.dsn, dbname="missing"), log) as (_, master):
        assert master.wait(60) != 0
    assert '"missing" does not exist' in log.read_text()
