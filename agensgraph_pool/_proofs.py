"""Each guard's proof: a statement on a little data, and the right answer."""

import secrets
from typing import Any, NamedTuple

import psycopg
from psycopg.types.json import Jsonb

from . import Connection
from .errors import ParameterError, UnsafeStatement

DATA = """
    CREATE (:v {k: 1, n: 5, name: 'Ann', tags: ['x', 'y']})-[:e {n: 1}]->
        (:v {k: 2, n: 9, name: 'bo'})-[:f {n: 2}]->(:w {k: 3, n: 1, name: 7}), (:v {k: 4, n: 7})
"""
# Answers that are not rows.
ERROR, REFUSED, UNREADABLE, CRASH = "an error", "refused", "a syntax error", "a crash"
CONCURRENT, MEMORY = "a second transaction", "all of the memory"


class Proof(NamedTuple):
    query: str
    right: list[Any] | str = ERROR
    """The first column, sorted unless the query sorts. A guard may also refuse the query."""
    then: str = ""
    """A query whose first column is the answer instead, to show what was stored."""
    needs: str = ""
    """CRASH, CONCURRENT or MEMORY: what it takes to show the fault, so not on a server in use."""
    params: tuple[Any, ...] | None = None
    between: str = ""
    """The query is prepared and run, then this, and the query's second run is the one judged."""

    def accepts(self, answer: list[Any] | str) -> bool:
        return answer in (self.right, REFUSED)


def run(proof: Proof, conn: psycopg.Connection[Any]) -> list[Any] | str:
    """The answer of the pool's connection or a bare one, in a graph that is rolled back.

    The connection must be in autocommit. An error in making the graph is raised.
    """
    graph = f"guards_{secrets.token_hex(6)}"
    with conn.transaction(force_rollback=True):
        conn.execute(f"CREATE GRAPH {graph}; SET LOCAL graph_path = {graph}; {DATA}")
        # Some faults show only under the plans that statistics lead to.
        conn.execute(f"ANALYZE {graph}.ag_vertex, {graph}.ag_edge, {graph}.v, {graph}.w")
        conn.execute(f"ANALYZE {graph}.e, {graph}.f")
        try:
            if proof.between:
                _column(conn, proof.query, proof.params)
                conn.execute(proof.between.format(graph=graph))
            answer = _column(conn, proof.query, proof.params)
            return _column(conn, proof.then, None) if proof.then else answer
        except (ParameterError, UnsafeStatement):
            return REFUSED
        except psycopg.Error as error:
            return CRASH if conn.closed else UNREADABLE if error.sqlstate == "42601" else ERROR


def _column(conn: psycopg.Connection[Any], query: str, params: tuple[Any, ...] | None) -> list[Any]:
    if params and isinstance(conn, Connection):
        rows: list[Any] = conn.execute_query(query, params).records
    else:
        cursor = conn.execute(query, params and [*map(Jsonb, params)], prepare=True)
        rows = cursor.fetchall() if cursor.description else []
    column = [row[0] for row in rows]
    return column if "ORDER BY" in query else sorted(column, key=repr)


_KEYS = "MATCH (n) RETURN coalesce(n.k, 0)"
_MARKED = "MATCH (n {x: 1}) RETURN n.k"
_REPLAN = "CREATE SCHEMA {graph}_other"  # Like ANALYZE, it has statements analysed again.
_SEARCH = "MATCH (a:v {k: 1}), (b:w), (p, x) = dijkstra((a)-[r]->(b), r.n) "

PROOFS = {
    "arrow-comment": Proof("MATCH (v:v)-->(:w)\nDETACH DELETE v", [1, 3, 4], _KEYS),
    "long-name": Proof(f"RETURN {{{'k' * 64}: 1}}", [{"k" * 64: 1}]),
    "folded-key": Proof("UNWIND %s AS row RETURN row.userId", [1], params=([{"userId": 1}],)),
    "collected": Proof("MATCH (w:w) WITH collect(w) AS ws RETURN ws[0].k", [3]),
    "merge-set": Proof("UNWIND [2, 1] AS x MERGE (w:w) SET w.x = x", [3], _MARKED),
    "sort-by-item": Proof("MATCH (v:v) RETURN v.n ORDER BY v.n", [5, 7, 9]),
    "path-bound": Proof("MATCH ()-[r*1..%s]->() RETURN 1", [1, 1, 1], needs=CRASH, params=(2,)),
    "path-map": Proof("UNWIND [1] AS z MATCH ()-[r*1..2 {n: z}]->() RETURN 1", [1], needs=CRASH),
    "path-types": Proof("MATCH (:v {k: 1})-[r:e|f*1..2]->(b) RETURN b.k", [2, 3]),
    "unnamed-path": Proof("MATCH (:v)-[*1..2]->(b) RETURN b.k", [2, 3, 3]),
    "missing-vertex": Proof(
        "MATCH (a:w) OPTIONAL MATCH (b:v {k: 0}) CREATE (a)-[:e]->(b)", needs=CRASH
    ),
    "merge-bound": Proof("MATCH (v:v) MERGE (v:v {size: 2})", needs=CRASH),
    "match-bound": Proof("MATCH (a:w) WITH a AS c MATCH (c:w) RETURN c.k", [3], needs=CRASH),
    "outer-map": Proof("MATCH (a:w) OPTIONAL MATCH (a {k: 1}) RETURN a.k", [3], needs=CRASH),
    "loop-pattern": Proof("MATCH p = (:w) RETURN [n IN nodes(p) | size((n)-[]->())]", [[0]]),
    "prepared-path": Proof("MATCH (:w)-[r:k*]->() RETURN 1", [1], between="CREATE (:w)-[:k]->()"),
    "path-weight": Proof(_SEARCH + "WHERE x = 3 RETURN x", [3]),
    "unwind-null": Proof("UNWIND [1, NULL] AS x WITH x WHERE x IS NOT NULL RETURN x", [1]),
    "set-map": Proof("MATCH (v:v) SET v = v.absent", needs=CRASH),
    "add-map": Proof("MATCH (v:v) SET v += v.absent", needs=CRASH),
    "prepared-add": Proof("MATCH (w:w) SET w += {x: 1} RETURN w.k", [3], between=_REPLAN),
    "set-key": Proof("MATCH (w:w) SET w['x'] = 1", [3], _MARKED),
    "nested-key": Proof("MATCH (w:w) SET w.a.b = 1 RETURN w.a.b", [1]),
    "deleted-values": Proof("MATCH (a:v {k: 4}) DELETE a RETURN a.n", [7]),
    "delete-rows": Proof("CREATE ()<-[:e]-(a)-[:e]->() DETACH DELETE a RETURN 1", [1]),
    "adjacent-deletes": Proof("MATCH (a:w) CREATE (b) DELETE b DETACH DELETE a", [1, 2, 4], _KEYS),
    "set-on-path": Proof("MATCH p = (:v)-[r*1..2]->(b) SET b.x = 1", [2, 3], _MARKED),
    "match-first": Proof("MATCH (a:v {k: 1})-[r*]->(c) DETACH DELETE c", [1, 4], _KEYS),
    "set-null": Proof("MATCH (a:w) OPTIONAL MATCH (b {k: 0}) SET a.x = 1 RETURN b IS NULL", [True]),
    "graph-name": Proof("CREATE GRAPH IF NOT EXISTS information_schema"),
    "rand": Proof("MATCH (a) WITH rand() AS r RETURN count(DISTINCT r)", [4]),
    "fractions": Proof("MATCH (a) WITH count(a) AS n RETURN 1::float8 / n", [0.25]),
    "escapes": Proof(r"RETURN coalesce(NULL, 'a\nb')", ["a\nb"]),
    "string-argument": Proof("MATCH (n) RETURN trim(n.name)", needs=CRASH),
    "number-argument": Proof("MATCH (v:v) RETURN abs(v.name)", needs=CRASH),
    "to-string": Proof("MATCH (w:w) RETURN toStringOrNull(w.n)", ["1"], needs=CRASH),
    "zone-argument": Proof("RETURN localdatetime(['UTC'][0]) IS NULL", [False], needs=CRASH),
    "percentile": Proof("RETURN percentileCont([1, 2], NULL) IS NULL", [True], needs=CRASH),
    "loop-result": Proof("RETURN [x IN [{b: 1}] | coalesce(x.a, x.b)]", [[1]]),
    "loop-aggregate": Proof("RETURN [x IN [1] | count(x)]", needs=CRASH),
    "loop-nested": Proof("UNWIND [5] AS x RETURN [x IN [1] | [y IN [2] | x + y]]", [[[3]]]),
    "list-conversion": Proof("RETURN toIntegerList(['7'])", [[7]]),
    "head-last": Proof("MATCH (:w)-[r*0..1]->() RETURN head(r) IS NULL", [True], needs=CRASH),
    "list-null": Proof("RETURN [x IN [1, NULL] WHERE x IS NOT NULL]", [[1]]),
    "negative-index": Proof("MATCH p = (:v)-[:f]->() RETURN nodes(p)[-1].k", [3]),
    "length": Proof("RETURN length(['Åsa'][0])", [3]),
    "range-to-length": Proof("RETURN range(0, length([]) - 1)", [[]]),
    "range-overflow": Proof("RETURN range(2147483646, 2147483647)", needs=CRASH),
    "range-of-one": Proof("RETURN range(1, 1)", [[1]]),
    "reverse-of-one": Proof("RETURN reverse([1])", [[1]]),
    "max-min": Proof("MATCH (n) RETURN max(n.n)", [9]),
    "grouping": Proof("MATCH (a:v), (b) RETURN count(b), a.k::int8", [4, 4, 4]),
    "collect-order": Proof(  # DISTINCT rules out grouping by a hash, which would keep the order.
        "MATCH (a), (b) WITH a, b ORDER BY b.n RETURN collect(b.n), a.k, count(DISTINCT b)",
        [[1, 5, 7, 9]] * 4,
    ),
    "sorting": Proof("UNWIND [2, 1, 3] AS x RETURN x ORDER BY x::int8", [1, 2, 3]),
    "whole-write": Proof("MATCH (a:v) SET a.x = 1 WITH a WHERE false RETURN a", [1, 2, 4], _MARKED),
    "sql-with": Proof("WITH t AS (CREATE (a:w) RETURN a) SELECT 1", [0, 1, 2, 3, 4], _KEYS),
    "union-after-write": Proof("CREATE (:w) RETURN 0 UNION MATCH (:w) RETURN count(*)", [0, 2]),
    "path-per-row": Proof("MATCH (a:v) WHERE exists((a)-[r*1..2]->(:w)) RETURN a.k", [1, 2]),
    "read-after-write": Proof("CREATE (:w {k: 5}) WITH 1 AS x MATCH (w:w) RETURN w.k", [3, 5]),
    "lost-update": Proof("MATCH (w:w) SET w.n = w.n + 1 RETURN w.n", [2], needs=CONCURRENT),
    "long-set": Proof("MATCH (w:w) SET w.n = 1" + ", w.x = 1" * 15, [3], _MARKED, needs=MEMORY),
    "view": Proof("CREATE TEMP VIEW v AS SELECT * FROM (RETURN range(1, 1)) t", [[1]], "TABLE v"),
    "prepared-dijkstra": Proof(_SEARCH + "RETURN x", [3], between=_REPLAN),
    "prepared-clock": Proof("RETURN datetime('UTC') IS NULL", [False], needs=CONCURRENT),
    "read-only": Proof("MATCH (w:w) SET w.x = 1", between="SET TRANSACTION READ ONLY"),
    "in-parameter": Proof("RETURN 2 IN %s", [True], params=([2],)),
}
