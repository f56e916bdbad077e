"""Under a `flask` command other than `run`, the pool opens at first use."""

import psycopg
import pytest
from click.testing import CliRunner
from flask import Flask
from flask.cli import FlaskGroup
from psycopg.conninfo import make_conninfo

from agensgraph_flask import init_app
from agensgraph_pool import ConnectionPool


@pytest.fixture
def flask_command(monkeypatch):
    monkeypatch.setenv("FLASK_RUN_FROM_CLI", "")  # The command sets it for the process.

    def invoke(pool, *args):
        def create_app():
            init_app(app := Flask(__name__), pool)

            @app.cli.command()
            def count():
                print(pool.execute_query("SELECT count(*) FROM seat").scalar())

            return app

        try:
            return CliRunner().invoke(FlaskGroup(create_app=create_app, load_dotenv=False), args)
        finally:
            pool.close()

    return invoke


def test_a_command_that_makes_no_query_needs_no_database(flask_command, dsn):
    done = flask_command(ConnectionPool(make_conninfo(dsn, dbname="missing")), "routes")
    assert (done.exit_code, "static" in done.output) == (0, True)


def test_a_command_connects_at_its_first_query(flask_command, dsn):
    assert flask_command(ConnectionPool(dsn), "count").output == "0\n"


def test_run_stops_at_a_wrong_setting(flask_command, dsn):
    pool = ConnectionPool(make_conninfo(dsn, dbname="missing"))
    done = flask_command(pool, "run", "--port=0", "--no-reload")
    assert isinstance(done.exception, psycopg.OperationalError)
