from concurrent.futures import ThreadPoolExecutor

import pytest
from box.models import Ticket
from django import db
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.migrations.state import ProjectState

from agensgraph_django import operations
from agensgraph_pool import errors
from cases.helpers import fetch, value

pytestmark = pytest.mark.django_db(transaction=True)


def films():
    return connection.execute_query("MATCH (f:film) RETURN count(f)").records[0][0]


@pytest.fixture
def tenant():
    connection.execute_query("CREATE GRAPH tenant")
    connection.execute_query("CREATE (:film)")
    yield "tenant"
    connection.close()
    connection.execute_query("DROP GRAPH tenant CASCADE")


def test_values_keep_their_types():
    given = {"code": "123", "path": "C:\\new", "tags": [], "nested": {"a": [1, 2.5]}}
    [(film,)] = connection.execute_query("CREATE (f:film %s) RETURN f", [given]).records
    assert (film.label, film.properties) == ("film", given)


def test_a_parameter_that_would_crash_the_server_is_refused():
    with pytest.raises(db.DataError) as raised:
        connection.execute_query("MATCH (f:film) SET f += %s", [None])
    assert isinstance(raised.value, errors.ParameterError)


def test_cypher_and_the_orm_roll_back_together():
    connection.execute_query("CREATE (:film)")
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        connection.execute_query("CREATE (:film)")
        Ticket.objects.create(seat=1)
        assert (films(), Ticket.objects.count()) == (2, 1)
        raise ZeroDivisionError
    assert (films(), Ticket.objects.count()) == (1, 0)


def test_concurrent_increments_all_count():
    def add(_):
        connection.execute_query("MATCH (f:film) SET f.n = f.n + 1")
        connection.close()

    connection.execute_query("CREATE (:film {n: 0})")
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add, range(60)))
    assert connection.execute_query("MATCH (f:film) RETURN f.n").records == [(60,)]


def test_cypher_is_counted_and_wrapped(django_assert_num_queries):
    def double(execute, sql, params, many, context):
        assert context["connection"].alias == "default"
        return execute(sql, [params[0] * 2], many, context)

    with django_assert_num_queries(1) as captured, connection.execute_wrapper(double):
        assert connection.execute_query("RETURN %s", [2]).records == [(4,)]
    assert captured[0]["sql"] == "RETURN %s"


def test_cypher_is_prepared_and_the_orm_is_not():
    connection.ensure_connection()
    for _ in range(8):
        films()
        Ticket.objects.count()
    prepared = value("SELECT coalesce(string_agg(statement, ''), '') FROM pg_prepared_statements")
    assert "count(f)" in prepared or connection.connection.shares_server
    assert "box_ticket" not in prepared


def test_a_graph_holds_for_its_block_whatever_is_rolled_back(tenant):
    with pytest.raises(db.DataError), transaction.atomic(), connection.set_graph(tenant):
        connection.execute_query("CREATE VLABEL film")
        assert films() == 0
        connection.execute_query("SELECT 1 / 0")
    assert films() == 1


@pytest.mark.parametrize("view", ["/run", "/run_async"])
def test_a_view_s_graph_ends_with_its_request(tenant, client, view):
    for get in (fetch, lambda path, **params: client.get(path, params)):
        assert get(view, graph=tenant, q="MATCH (n) RETURN count(n)").json() == [[0]]
        assert get(view, q="SHOW graph_path").json() == [["moviekb"]]
        assert films() == 1


def test_a_graph_that_does_not_exist_is_refused_and_changes_nothing():
    with pytest.raises(errors.GraphNotFound, match="nowhere"):
        connection.set_graph("nowhere")
    assert value("SHOW graph_path") == "moviekb"


def test_truncating_chosen_tables_keeps_the_graph():
    connection.execute_query("CREATE (:film)")
    connection.ops.execute_sql_flush(connection.ops.sql_flush(no_style(), ["box_ticket"]))
    assert films() == 1


def test_names_in_operations_stay_names():
    label, key = 'Odd"; DROP TABLE box_ticket; --%s', "first Name"
    steps = [
        operations.CreateVertexLabel(label),
        operations.CreatePropertyIndex(label, key, name='by "name"'),
        operations.CreateUniqueConstraint(label, key, name="One; Each"),
    ]
    create = 'CREATE (:"Odd""; DROP TABLE box_ticket; --%s" {"first Name": 1})'
    with connection.schema_editor() as editor:
        for step in steps:
            step.database_forwards("box", editor, ProjectState(), ProjectState())
    connection.execute_query(create)
    with pytest.raises(db.IntegrityError):
        connection.execute_query(create)
    with connection.schema_editor() as editor:
        for step in reversed(steps):
            step.database_backwards("box", editor, ProjectState(), ProjectState())
    assert value("SELECT count(*) FROM ag_label WHERE labname = %s", [label]) == 0


def test_a_thread_keeps_its_connection_only_after_a_write_that_may_leave_state():
    connection.execute_query("CREATE VLABEL IF NOT EXISTS film")
    connection.execute_query("CREATE OR REPLACE FUNCTION mine() RETURNS int RETURN 1")
    connection.close()
    for query in [
        "CREATE (:film {title: 'Low Tide'})",
        "MERGE (f:film {title: toUpper('Low Tide')}) SET f.seen = abs(-1) RETURN id(f)",
        "MATCH (f:film) DETACH DELETE f RETURN count(*)",
    ]:
        connection.execute_query(query)
        assert not connection.pool.connections_lent, query
    connection.execute_query("CREATE (:film {number: mine()})")
    assert connection.pool.connections_lent == 1
    connection.close()
