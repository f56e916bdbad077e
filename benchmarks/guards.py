"""What each guard that rewrites a statement costs, beside the bare server, at two sizes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import psycopg
from psycopg.types.json import Jsonb

from agensgraph_pool import Connection, ConnectionPool

from . import network
from .harness import Lab
from .network import Network

PATIENCE = 5
"""The seconds after which the server stops a statement."""
LABELS = (60, 600)


class Timing(NamedTuple):
    guard: str
    what: str
    query: str
    bare_is_right: bool = True
    """Then both must give the same rows."""
    has_labels: bool = False
    """It runs on a graph that grows in labels, and not in people."""


_ALL = "MATCH (p:person) "
_SOME = "MATCH (p:person) WHERE p.number < 1000 "
_ONE = "MATCH (p:person {number: %(start)s}) "
_BOTH = "MATCH (p:person {number: %(start)s}), (q:person {number: %(friend)s}) "
_WRITE = "CREATE (:visit {page: 1}) WITH 1 AS one "
_ROWS = "UNWIND %(rows)s AS r "

# fmt: off
TIMINGS = [
    Timing("unnamed-path", "One edge",
           _ONE + "MATCH (p)-[:knows*1..1]->(q) RETURN count(q)", False),
    Timing("path-per-row", "One or two edges",
           _ONE + "MATCH (p)-[r:knows*1..2]->(q) RETURN count(q)"),
    Timing("path-per-row", "exists() of up to six, far end free",
           _ONE + "RETURN exists((p)-[:knows*1..6]->())", False),
    Timing("path-per-row", "exists() of any length",
           _ONE + "RETURN exists((p)-[:knows*]->())", False),
    Timing("path-per-row", "exists() of up to six, far end bound",
           _BOTH + "RETURN exists((p)-[:knows*1..6]->(q))", False),
    Timing("prepared-path", "One edge", _ONE + "MATCH (p)-[r:knows*1..1]->(q) RETURN count(q)"),
    Timing("path-weight", "dijkstra() to a neighbour",
           _BOTH + "MATCH (path, w) = dijkstra((p)-[r:knows]->(q), 1) WHERE w > 0 RETURN w", False),
    Timing("unwind-null", "A list for each person",
           _ALL + "UNWIND [p.city, p.joined] AS x RETURN count(x)"),
    Timing("set-map", "1,000 people", _SOME + "SET p = properties(p)"),
    Timing("add-map", "1,000 rows", _ROWS + "MATCH (p:person {number: r.number}) SET p += r"),
    Timing("prepared-add", "One person", _ONE + "SET p += %(map)s"),
    Timing("set-key", "1,000 people", _SOME + "SET p['page'] = 1"),
    Timing("nested-key", "1,000 people", _SOME + "SET p.address.zip = 1"),
    Timing("long-set", "Five items for 1,000 people",
           _SOME + "SET p.a = 1, p.b = 2, p.c = p.city, p.d = p.email, p.e = NULL"),
    Timing("merge-set", "1,000 rows", _ROWS + "MERGE (p:person {number: r.number}) SET p.page = 1"),
    Timing("deleted-values", "One person", _ONE + "DETACH DELETE p RETURN p.email", False),
    Timing("lost-update", "One person", _ONE + "SET p.city = p.city + 1"),
    Timing("lost-update", "1,000 people", _SOME + "SET p.city = p.city + 1"),
    Timing("delete-rows", "One person", _ONE + "DETACH DELETE p RETURN count(*)", False),
    Timing("adjacent-deletes", "One person",
           _ONE + "CREATE (v:visit) DELETE v DETACH DELETE p", False),
    Timing("set-on-path", "One edge", _ONE + "MATCH path = (p)-[r:knows*1..1]->(q) SET q.page = 1"),
    Timing("match-first", "MATCH and MERGE of 1,000 rows",
           _ROWS + "MATCH (p:person {number: r.number}) MERGE (v:visit {number: r.number})"),
    Timing("set-null", "1,000 people",
           _SOME + "OPTIONAL MATCH (q:person {number: p.joined}) SET p.page = 1 RETURN count(q)"),
    Timing("graph-name", "CREATE GRAPH", "CREATE GRAPH IF NOT EXISTS scratch"),
    Timing("rand", "For each person", _ALL + "WITH rand() AS r RETURN count(r)"),
    Timing("fractions", "For each person", _ALL + "RETURN count(p.city::float8 / 4)"),
    Timing("escapes", "For each person", _ALL + r"RETURN count(coalesce(p.note::text, 'a\nb'))"),
    Timing("string-argument", "toLower() with an index",
           _ALL + "WHERE toLower(p.email) = %(email)s RETURN p.number"),
    Timing("string-argument", "For each person", _ALL + "RETURN count(toUpper(p.email))"),
    Timing("number-argument", "abs() with an index",
           _ALL + "WHERE abs(p.joined) = %(start)s RETURN p.number"),
    Timing("number-argument", "For each person", _ALL + "RETURN count(ceil(p.joined))"),
    Timing("to-string", "For each person", _ALL + "RETURN count(toStringOrNull(p.city::int8))"),
    Timing("zone-argument", "For each person",
           _ALL + "RETURN count(localdatetime(p.zone::text::name))"),
    Timing("percentile", "1,000 people",
           _SOME + "RETURN count(percentileCont([p.city, p.joined], p.city / 100.0))"),
    Timing("loop-result", "For each person",
           _ALL + "RETURN count([x IN [{b: p.city}] | coalesce(x.a, x.b)])"),
    Timing("list-conversion", "For each person", _ALL + "RETURN count(toIntegerList([p.city]))"),
    Timing("head-last", "The paths of one person",
           _ONE + "MATCH (p)-[r:knows*1..1]->() RETURN count(head(r))"),
    Timing("list-null", "For each person",
           _ALL + "RETURN count([x IN [p.city, 1] WHERE x IS NOT NULL])"),
    Timing("negative-index", "The paths of one person",
           _ONE + "MATCH path = (p)-[:knows]->() RETURN count(nodes(path)[-1])", False),
    Timing("length", "For each person", _ALL + "RETURN count(length(p.email))"),
    Timing("range-overflow", "For each person", _ALL + "RETURN count(range(-1, p.city::int4))"),
    Timing("range-to-length", "For each person",
           _ALL + "RETURN count(range(0, length([p.city, 1])))"),
    Timing("range-of-one", "For each person", _ALL + "RETURN count(range(1, 3))"),
    Timing("reverse-of-one", "For each person", _ALL + "RETURN count(reverse([p.city, 1]))"),
    Timing("max-min", "With an index", _ALL + "RETURN max(p.joined)"),
    Timing("max-min", "Of strings, with no index", _ALL + "RETURN max(p.email)", False),
    Timing("max-min", "For each city", _ALL + "RETURN p.city, max(p.joined)", False),
    Timing("grouping", "1,000 people by city", _SOME + "RETURN p.city::int8, count(*)", False),
    Timing("collect-order", "By city",
           _ALL + "WITH p ORDER BY p.joined WITH p.city AS city, collect(p.number) AS numbers "
           "RETURN city, numbers[0]", False),
    Timing("sorting", "The first five",
           _ALL + "RETURN p.joined AS joined ORDER BY joined::int8 LIMIT 5", False),
    Timing("sort-by-item", "The first five",
           _ALL + "RETURN p.joined ORDER BY p.joined LIMIT 5", False),
    Timing("in-parameter", "A property IN 1,000",
           _ALL + "WHERE p.number IN %(ids)s RETURN count(p)"),
    Timing("in-parameter", "NOT a property IN 1,000",
           _ALL + "WHERE NOT p.number IN %(ids)s RETURN count(p)"),
    Timing("in-parameter", "A variable IN 1,000",
           _ALL + "WITH p.number AS n WHERE n IN %(ids)s RETURN count(n)"),
    Timing("whole-write", "SET and RETURN of 1,000", _SOME + "SET p.page = 1 RETURN p.number"),
    Timing("read-after-write", "A write, then MATCH and LIMIT 5",
           _WRITE + _ALL + "RETURN p.number LIMIT 5"),
    Timing("read-after-write", "A write, then two MATCHes and one WHERE",
           _WRITE + _ALL + "MATCH (p)-[:knows]->(q:person) WHERE p.number = %(start)s "
           "RETURN q.number"),
    Timing("read-after-write", f"Write, read and RETURN, with {LABELS[0]} and {LABELS[1]} labels",
           _WRITE + _ALL + "RETURN p.number", has_labels=True),
]
# fmt: on


@dataclass
class Side:
    """One statement, bare or guarded."""

    send: Callable[[], list[Any]]
    conn: psycopg.Connection[Any]
    seconds: list[float] = field(default_factory=list)
    rows: list[Any] | None = None
    """None if the server failed it."""

    def run(self) -> None:
        self.conn.execute("SELECT")  # The BEGIN is not timed.
        start = perf_counter()
        try:
            self.rows = sorted(map(tuple, self.send()), key=repr)
        except psycopg.Error:
            if self.conn.closed:
                raise
            self.rows = None
        self.seconds.append(perf_counter() - start)
        self.conn.rollback()

    @property
    def milliseconds(self) -> float:
        return median(self.seconds) * 1e3


class Cost(NamedTuple):
    bare: Side
    guarded: Side

    @property
    def is_within_limit(self) -> bool:
        return self.guarded.milliseconds <= 1.5 * self.bare.milliseconds + 1


class Result(NamedTuple):
    timing: Timing
    costs: list[Cost]

    @property
    def fault(self) -> str:
        for bare, guarded in self.costs:
            if guarded.rows is None and guarded.seconds[-1] < PATIENCE:
                return "failed: the server refused the guarded statement"
            both_ran = None not in (bare.rows, guarded.rows)
            if both_ran and self.timing.bare_is_right and bare.rows != guarded.rows:
                return f"wrong: {guarded.rows!r:.40} in place of {bare.rows!r:.40}"
        return ""


def parameters(graph: Network) -> dict[str, Any]:
    """The start knows few people, who know few: a variable-length edge is slow for each."""
    known = graph.known
    start = next(
        n
        for n in range(graph.people // 2, graph.people)
        if len(known[n]) == 2 and all(0 < len(known[end]) < 6 for end in known[n])
    )
    return {
        "start": start,
        "friend": known[start][0],
        "email": graph.email(start).lower(),
        "ids": list(range(1000)),
        "map": {"page": 1},
        "rows": [{"number": n, "page": 1} for n in range(1000)],
    }


def measure(timings: list[Timing], lab: Lab) -> Iterator[Result]:
    graphs = [network.tenants(lab.people)[0], network.large(lab.people)]
    with psycopg.connect(lab.dsn, autocommit=True) as conn:
        for graph in graphs:
            graph.load(lab.dsn)
            _add_indexes(conn, graph.graph)
        if any(timing.has_labels for timing in timings):
            for count in LABELS:
                _add_labels(conn, count, lab)
    # Neither side prepares, so each time includes the planning.
    options: dict[str, Any] = {
        "prepare_threshold": None,
        "options": f"-c statement_timeout={PATIENCE}s",
    }
    with (
        psycopg.connect(lab.dsn, **options) as bare,
        ConnectionPool(lab.dsn, min_size=1, kwargs=options) as pool,
    ):
        params = list(map(parameters, graphs))
        for timing in timings:
            names = (
                [f"labels_{n}" for n in LABELS] if timing.has_labels else [g.graph for g in graphs]
            )
            costs = []
            for name, values in zip(names, params, strict=True):
                bare.execute(f"SET graph_path = {name}")
                bare.commit()
                with pool.connection(graph=name) as guarded:
                    costs.append(_compare(timing, values, bare, guarded, lab))
            yield Result(timing, costs)


def _compare(
    timing: Timing,
    params: dict[str, Any],
    bare: psycopg.Connection[Any],
    guarded: Connection,
    lab: Lab,
) -> Cost:
    def send_bare() -> list[Any]:
        cursor = bare.execute(literal, wrapped)
        return cursor.fetchall() if cursor.description else []

    def send_guarded() -> list[Any]:
        return guarded.execute_query(timing.query, params).records

    # The bare server takes no parameter after IN.
    literal = timing.query.replace("IN %(ids)s", f"IN {params['ids']}")
    wrapped = {name: Jsonb(value) for name, value in params.items()}
    guarded.as_sent(timing.query, params)  # The pool reads a text once, which is not timed.
    cost = Cost(Side(send_bare, bare), Side(send_guarded, guarded))
    for turn in range(lab.pick(15, 1)):
        for side in cost if turn % 2 else reversed(cost):
            # Slow statements run fewer times.
            if sum(side.seconds) < (1 if turn < 3 else 0.1):
                side.run()
    return cost


def _add_indexes(conn: psycopg.Connection[Any], graph: str) -> None:
    """As another client makes them, with no guard."""
    conn.execute(f"SET graph_path = {graph}")
    for key in ("joined", "toLower(email)", "abs(joined)"):
        conn.execute(f"CREATE PROPERTY INDEX ON person (({key}))")
    conn.execute(f"ANALYZE {graph}.person")


def _add_labels(conn: psycopg.Connection[Any], count: int, lab: Lab) -> None:
    conn.execute(f"CREATE GRAPH labels_{count}; SET graph_path = labels_{count}")
    conn.execute("CREATE VLABEL visit; CREATE (:person {number: 1})")
    for number in range(lab.pick(count, count // 10)):
        conn.execute(f"CREATE VLABEL kind_{number}")
