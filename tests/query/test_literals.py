"""The server reads a Cypher string as JSON text, and psycopg quotes a value for SQL."""

import pytest
from psycopg import ClientCursor, sql

import agensgraph_pool
from agensgraph_pool.errors import ParameterError

pytestmark = pytest.mark.cypher

MISREAD = [r"C:\new\table", r"\u0041", "it's\\", "one\ntwo", "100%%\\n"]
CREATE = "CREATE (n:tag {a: %s}) RETURN n.a"


@pytest.fixture
def conn(dsn, graph):
    pool = agensgraph_pool.ConnectionPool(dsn, graph=graph, min_size=1)
    with pool, pool.connection() as conn:
        yield conn


def composed(value):
    return sql.SQL("CREATE (n:tag {{a: {}}}) RETURN n.a").format(value)


def test_a_value_that_would_be_misread_is_refused(conn):
    ways = [
        lambda value: conn.execute_query(composed(value)),
        lambda value: conn.execute_query(composed(value) + sql.SQL(", %s"), [1]),
        lambda value: conn.execute_query(composed(value) + sql.SQL("; SELECT 1")),
        lambda value: list(conn.stream(composed(value))),
        lambda value: conn.execute(composed(value)),
        lambda value: ClientCursor(conn).execute(CREATE, [value]),
        lambda value: ClientCursor(conn).execute("RETURN %(a)s::text", {"a": value}),
        lambda value: ClientCursor(conn).executemany("RETURN %s", [["plain"], [value]]),
    ]
    for value in MISREAD:
        for way in ways:
            with pytest.raises(ParameterError, match=r"backslash.*as a parameter"):
                way(value)
    assert conn.execute_query("MATCH (n) RETURN count(n)").scalar() == 0
    assert [conn.execute_query(CREATE, [value]).scalar() for value in MISREAD] == MISREAD


def test_other_literals_keep_their_meaning(conn):
    cursor, plain, path = ClientCursor(conn), 'it\'s "é"', MISREAD[0]
    assert conn.execute_query(composed(plain)).scalar() == plain
    typed = r"RETURN 'a\nb', E'a\\nb', %s"
    assert cursor.execute(typed, [plain]).fetchone() == ("a\nb", "a\nb", plain)
    assert cursor.execute("SELECT %s", [path]).fetchone() == (path,)
    mixed = "SELECT %s, x FROM (RETURN 1 AS x) AS t"
    assert cursor.execute(mixed, [path]).fetchone() == (path, 1)
    assert cursor.execute("RETURN %s::name", [path]).fetchone() == (path,)
