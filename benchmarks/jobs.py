"""The data, the statements that contenders run on it, and the right answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from string import ascii_lowercase
from typing import Any, NamedTuple

import psycopg

from agensgraph_pool import ConnectionPool

GRAPH = "bench"
PEOPLE = 10_000
TENANTS = [f"tenant_{number}" for number in range(100)]
FIND = "MATCH (p:person) WHERE p.number = %s RETURN p.name, p.born"
FIND_IN_SQL = "SELECT name, born FROM person WHERE number = %s"

Rows = Sequence[Any]


class Id(str):
    """The id of a vertex, which each client sends in its own way."""


class Call(NamedTuple):
    query: str
    params: tuple[Any, ...]
    expected: object
    graph: str | None = None


def as_tuples(rows: Rows) -> object:
    return list(map(tuple, rows))


@dataclass(frozen=True)
class Job:
    """`calls` are made in turn, and `read` turns each one's rows into its `expected` answer."""

    calls: Sequence[Call]
    read: Callable[[Rows], object] = as_tuples


def person(number: int) -> tuple[str, int]:
    """The name and the year of birth of a fictional person."""
    return f"Person {number}", 1900 + number % 100


def load(dsn: str) -> None:
    people = [(number, *person(number)) for number in range(PEOPLE)]
    with ConnectionPool(dsn, graph=GRAPH, min_size=1) as pool, pool.connection() as conn:
        conn.execute_query(
            "UNWIND %s AS p CREATE (:person {number: p[0], name: p[1], born: p[2]})", [people]
        )
        conn.execute_query("UNWIND %s AS n CREATE (:counter {number: n})", [list(range(1000))])
        conn.execute(
            """
            CREATE UNIQUE PROPERTY INDEX ON person (number);
            CREATE UNIQUE PROPERTY INDEX ON counter (number);
            CREATE VLABEL note;
            CREATE TABLE person (number int PRIMARY KEY, name text, born int);
            ANALYZE;
            MATCH (a:person), (b:person) WHERE a.number < 1000 AND b.number = a.number + 1
            CREATE (a)-[:knows {since: a.born}]->(b)
            """
        )
        with conn.cursor().copy("COPY person FROM STDIN") as copy:
            for row in people:
                copy.write_row(row)
    with psycopg.connect(dsn, autocommit=True) as plain:
        plain.execute("VACUUM ANALYZE")


@cache
def load_tenants(dsn: str) -> None:
    with psycopg.connect(dsn, autocommit=True) as conn:
        for name in TENANTS:
            conn.execute(
                f"CREATE GRAPH {name}; SET graph_path = {name}; CREATE (:owner {{name: '{name}'}})"
            )


def _lookups(query: str) -> Job:
    """`query` may hold a `{}`, which makes each of the thousand statements distinct."""
    return Job([Call(query.format(n), (n,), [person(n)]) for n in range(0, PEOPLE, 10)])


def _births(rows: Rows) -> object:
    return sum([vertex.properties["born"] for (vertex,) in rows])


def _acquaintances(rows: Rows) -> object:
    return sum([edge.properties["since"] for (edge,) in rows])


def _path_ends(rows: Rows) -> object:
    return sum([path.vertices[-1].properties["born"] + len(path.edges) for (path,) in rows])


def _years(start: int, stop: int) -> int:
    return sum(person(number)[1] for number in range(start, stop))


def vertices(count: int) -> Job:
    query = f"MATCH (p:person) RETURN p LIMIT {count}"
    return Job([Call(query, (), _years(0, count))], _births)


def parameter(count: int) -> Job:
    batch = {"people": [{"name": person(n)[0], "born": person(n)[1]} for n in range(count)]}
    query = "UNWIND [%s] AS batch RETURN batch.people[-1].name"
    return Job([Call(query, (batch,), [person(count - 1)[:1]])])


def _unseen(clauses: int, count: int) -> Job:
    """More distinct statements than any cache keeps, which differ by more than their digits."""
    names = ("".join(letters) for letters in product(ascii_lowercase, repeat=3))
    calls = []
    for number, name in zip(range(count), names, strict=False):
        filters = "WITH p WHERE p.born > 0 " * (clauses // 2)
        query = FIND.replace("RETURN", f"{filters}RETURN") + f" AS born_{name}"
        calls.append(Call(query, (number,), [person(number)]))
    return Job(calls)


UNSEEN, UNSEEN_LONG = _unseen(0, PEOPLE), _unseen(200, 2000)
MANY_VERTICES = Call("MATCH (p:person) UNWIND %s AS n RETURN p", ([0] * 150,), 150 * PEOPLE)
LOOKUP = _lookups(FIND)
SQL_LOOKUP = _lookups(FIND_IN_SQL)
DISTINCT = _lookups(FIND + " AS born_{}")
UNREAD_VERTICES = Job([vertices(PEOPLE).calls[0]._replace(expected=PEOPLE)], len)
EDGES = Job([Call("MATCH ()-[k:knows]->() RETURN k", (), _years(0, 1000))], _acquaintances)
PATHS = Job(
    [Call("MATCH p = (:person)-[:knows]->(:person) RETURN p", (), _years(1, 1001) + 1000)],
    _path_ends,
)
_UPDATE = "MATCH (c:counter) WHERE c.number = %s SET c.seen = %s RETURN c.seen"
UPDATES = Job([Call(_UPDATE, (n % 1000, n), [(n,)]) for n in range(2000)])
_INSERT = "CREATE (n:note {number: %s}) RETURN n.number"
INSERTS = Job([Call(_INSERT, (n,), [(n,)]) for n in range(1000)])
OWNERS = Job([Call("MATCH (o:owner) RETURN o.name", (), [(name,)], name) for name in TENANTS])
SLOW = Job([Call("SELECT 1 FROM pg_sleep(0.02)", (), [(1,)])])
