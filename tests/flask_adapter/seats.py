"""What the tests' views do."""

from agensgraph_flask import get_conn
from tests.driving import ask


def sell(number=1):
    get_conn().execute("INSERT INTO seat VALUES (%s)", [number])


def sold(dsn):
    return ask(dsn, "SELECT coalesce(array_agg(number ORDER BY number), '{}') FROM seat")


def visit(app, view, url="/"):
    app.add_url_rule("/", view_func=view)
    return app.test_client().get(url, buffered=True)
