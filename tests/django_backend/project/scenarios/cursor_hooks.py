"""What `../../test_cursor_hooks.py` runs inside the project."""

from box.models import Ticket
from django.db import connection
from django.http import HttpResponse
from django.test import RequestFactory
from psycopg import sql


def test_django_tenants_sets_its_schema_for_execute_query_on_one_pool():
    pool = connection.pool
    for schema in ["north", "south"] * 8:
        connection.set_schema(schema)
        with connection.chunked_cursor() as cursor:
            assert cursor.execute("TABLE who").fetchall() == [(schema,)]
        for _ in range(2):
            assert connection.execute_query("TABLE who").records == [(schema,)]
        assert connection.pool is pool


def test_the_debug_toolbar_lists_cypher():
    from debug_toolbar.toolbar import DebugToolbar  # Only with its app installed.

    request = RequestFactory().get("/")
    panel = DebugToolbar(request, lambda _: HttpResponse()).get_panel_by_id("SQLPanel")
    panel.enable_instrumentation()
    query = "CREATE (f:film %s) RETURN f.code"
    assert connection.execute_query(query, [{"code": "123"}]).records == [("123",)]
    assert Ticket.objects.count() == 0
    panel.generate_stats(request, HttpResponse())
    cypher, orm = panel.get_stats()["queries"]
    assert (cypher["raw_sql"], "box_ticket" in orm["sql"]) == (query, True)


def test_a_literal_in_a_composed_query_stays_out_of_traces():
    events = []
    connection.pool.on_query = events.append
    query = sql.SQL("SELECT {}").format("hunter2")
    assert connection.execute_query(query).records == [("hunter2",)]
    assert events[-1].query == "SELECT ?"
