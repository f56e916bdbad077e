"""Flask-SQLAlchemy and Flask-Migrate, on an engine from a URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agensgraph_sqlalchemy import pool_of
from tests.driving import ask

pytest.importorskip("flask_migrate")

from tests.sqlalchemy_adapter.apps import shop

APPS = Path(shop.__file__).parent


@pytest.fixture
def serve(url, dsn):
    ask(dsn, "CREATE TABLE film (title text PRIMARY KEY)")
    engines = []

    def serve(**options):
        app = shop.create_app(url, **options)
        with app.app_context():
            engines.append(shop.db.engine)
        return app.test_client()

    yield serve
    assert pool_of(engines[0]).connections_lent == 0
    engines[0].dispose()


def test_a_view_stores_and_pages_through_its_models(serve, dsn):
    client = serve()
    assert [client.post(f"/films/{title}").json for title in "ba"] == [["b"], ["a", "b"]]
    assert client.post("/films/a").status_code == 500
    assert ask(dsn, "SELECT count(*) FROM film") == 2


def test_the_session_has_the_request_s_deadline(serve, dsn):
    assert serve(deadline=0.5).post("/slow").status_code == 504
    assert ask(dsn, "SELECT count(*) FROM film") == 0


def test_the_session_has_the_request_s_tenant(serve, graph):
    client = serve(
        graph=lambda request: graph if request.args else None,
        settings=lambda request: request.args.to_dict(),
    )
    for role in ("pg_monitor", "pg_signal_backend"):
        assert client.get(f"/who?role={role}").json == [role, graph]
        assert client.get("/who").json == ["postgres", None]


def flask(url, folder, *arguments):
    command = [sys.executable, "-m", "flask", "--app", APPS / "shop.py", *arguments]
    env = os.environ | {"DATABASE_URL": url.render_as_string(hide_password=False)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.cypher
def test_flask_db_needs_no_database_to_begin_and_can_create_the_graph(url, dsn, tmp_path):
    url = url.update_query_dict({"graph": "shop"})
    flask(url.set(database="missing"), tmp_path, "db", "init")
    shutil.copy(APPS / "revision.py", tmp_path / "migrations/versions")
    flask(url, tmp_path, "db", "upgrade")
    assert ask(dsn, "SELECT properties FROM shop.shelf") == {"name": "new"}
    assert "No changes in schema detected" in flask(url, tmp_path, "db", "migrate")
