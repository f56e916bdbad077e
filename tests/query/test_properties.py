"""Generated statements on the real server, and generated text through the lexer and the parser."""

import random
import re
import sys
import tracemalloc
from contextlib import suppress

import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agensgraph_pool._query import bind, settings_named
from agensgraph_pool._query.analysis import MAX_CYPHER_BYTES
from agensgraph_pool._query.effects import commands_in
from agensgraph_pool._query.tokens import Tokens
from agensgraph_pool.errors import UnsafeStatement
from tests.query.client import GRAPH, SPILL, analyse, analyse_sent, dialect, outcome

# In each, a capital letter in angle brackets stands for one of the choices under that letter.
CHOICES = {
    "S": [
        "?s", "?s", "a.name", "toLower(<S>)", "toUpper(<S>)", "trim(<S>)", "(<S> + <S>)",
        "replace(<S>, ?s, ?s)", "((<S>)::text || ?s)", "reverse(?s)", "substring(<S>, ?p)",
        "substring(?s, ?p + 1, ?p)", "coalesce(a.name, ?s)", "toString(<N>)", "left(?s, ?p)",
        "CASE WHEN <B> THEN <S> ELSE ?s END", "concat(?s, ?i)",
    ],
    "N": [
        "?i", "?f", "a.n", "a.k", "(- ?i)", "(<N> + <N>)", "(<N> * ?i)", "abs(<N>)", "floor(<N>)",
        "length(?s)", "length(<L>)", "coalesce(a.absent, <N>)", "head(<L>)", "last(<L>)",
        "(<L>)[?p]", "(?f)::int4",
    ],
    "L": [
        "?l", "[<N>, ?i]", "reverse(<L>)", "range(?p, ?p)", "tail(<L>)", "(<L> + ?l)",
        "[x IN <L> | coalesce(x + ?i, x)]", "[x IN <L> WHERE x IN ?l]",
    ],
    "B": [
        "?b", "(<N> < <N>)", "(<S> = <S>)", "(<N> IN ?l)", "(a.k IN ?l)", "(NOT <B>)",
        "(<B> AND <B>)", "(<B> OR <B>)", "(<S> STARTS WITH ?s)", "({k: a.k} IN ?M)",
        "(a.k IN ?n)", "any(x IN ?l WHERE x = a.k)", "(a.name IS NULL)",
    ],
    "E": ["<S>", "<N>", "<L>", "<B>"],
    "M": [
        "MATCH (a:v)", "MATCH (a:v ?m)", "MATCH (a:v) WHERE <B>", "MATCH (a:v {k: ?p})",
        "MATCH (a:v)-[r]->(b)", "MATCH p = (a:v)-[*1..2]->(b)", "MATCH (z:w), (a:v), (z)<-[s]-(y)",
        "MATCH (a:v) OPTIONAL MATCH (a)-[r:f]->(b)", "UNWIND ?l AS u MATCH (a:v {k: u})",
        "MATCH (a:v) WITH * ORDER BY a.k SKIP ?p LIMIT ?p", "MATCH (b:w)<-[r*0..2]-(a:v)",
    ],
    "T": [
        "RETURN <E>, <E>", "RETURN a.k, <E> AS e", "RETURN *", "RETURN max(<N>), count(*), <S>",
        "SET a.x = <E> RETURN *", "SET a += ?m", "REMOVE a.n RETURN a", "DETACH DELETE a",
        "CREATE (a)-[:e {x: <E>}]->(:w ?m)", "MERGE (c:w ?m) RETURN c.k",
        "WITH a, <E> AS e WHERE <B> SET a.x = e RETURN a.x",
    ],
}  # fmt: skip
VALUES = {
    "s": ["", "Ann", "12", " b'o ", "true", "é"],
    "i": [-3, 0, 1, 7, 5000000000],
    "p": [0, 1, 2],
    "f": [0.5, -1.25],
    "b": [True, False],
    "l": [[1], [2, 1], [4, 9, 4]],
    "n": [[1, None]],
    "m": [{}, {"k": 1}, {"k": 2, "name": "bo"}, {"tags": ["y"]}, {"tags": ["x", "y"]}],
    "M": [[{"k": 1}], [{"k": 2, "n": 1}, 4]],
}
ODD_VALUES = [
    None,
    "x",
    "1" * 99,
    1984,
    -1.5,
    True,
    [],
    [None],
    ["x" * 99, 1],
    [[1]],
    {},
    2**31 - 1,
]
ODD_OPERANDS = [
    "%s",
    "%s",
    "a.name",
    "a.n",
    "a.tags",
    "a.absent",
    "a",
    "r",
    "nodes(p)",
    "NULL",
    "u",
]
FUNCTIONS = """abs ceil floor sign sqrt exp cos log round toLower toUpper trim ltrim rtrim reverse
    head last tail length keys toString toStringOrNull toBoolean toBooleanOrNull toStringList
    toIntegerList toFloatList isEmpty array_size datetime localdatetime get_time string_reverse
    properties labels max min left/2 right/2 atan2/2 split/2 percentileCont/2 percentileDisc/2
    substring/2 coalesce/2 replace/3""".split()  # noqa: SIM905


def generate(rng):
    """A statement with placeholders, and its parameters."""
    query = "<M> <T>"
    for _ in range(3):
        query = re.sub("<([A-Z])>", lambda found: rng.choice(CHOICES[found[1]]), query)
    while "<" in query.replace(" < ", "").replace("<-", ""):
        query = re.sub("<([A-Z])>", lambda found: CHOICES[found[1]][0], query)
    params = [rng.choice(VALUES[kind]) for kind in re.findall(r"\?(\w)", query)]
    return re.sub(r"\?\w", "%s", query), params


def literal(value):
    match value:
        case None:
            return "NULL"
        case str():
            return "'" + value.replace("'", "''") + "'"
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case dict():
            return "{" + ", ".join(f"{key}: {literal(each)}" for key, each in value.items()) + "}"
    return str(value)


spilling_too = pytest.mark.parametrize("graph_db", ["", SPILL], ids=["", "spilling"], indirect=True)


@pytest.fixture
def graph_db(db, request):
    db.conn.execute(f"{GRAPH}; {getattr(request, 'param', '')}; SET jit = off; ANALYZE")
    db.conn.execute("SET max_parallel_workers_per_gather = 0")
    db.conn.execute("SET statement_timeout = 10000")  # A generated search can be endless.
    return db


@pytest.mark.cypher
def test_parameters_give_what_literals_give(graph_db):
    db, rng, compared = graph_db, random.Random(1), 0
    for _ in range(400):
        query, params = generate(rng)
        if expected := outcome(db, db.run, query % tuple(map(literal, params))):
            assert outcome(db, db.run, query, params) == expected, (query, params)
            compared += 1
    assert compared > 300


@pytest.mark.cypher
@spilling_too
def test_the_pool_gives_what_the_bare_server_gives_where_that_is_right(graph_db):
    db, rng, compared = graph_db, random.Random(2), 0
    faulty = re.compile(
        r"max\(|range\(|reverse\(|\[\*|\| coalesce|\]-.*(DELETE|MERGE)|OPTIONAL.*(SET|REMOVE)"
        r"|\]-.*SET.*RETURN \*"
    )
    for _ in range(400):
        query, params = generate(rng)
        query %= tuple(map(literal, params))
        if not faulty.search(query) and (expected := outcome(db, db.bare, query)):
            assert outcome(db, db.run, query) == expected, query
            compared += 1
    assert compared > 150


def odd_call(rng, depth):
    if not depth:
        return rng.choice(ODD_OPERANDS)
    name, _, count = rng.choice(FUNCTIONS).partition("/")
    call = (
        f"{name}({', '.join(odd_call(rng, rng.randrange(depth)) for _ in range(int(count or 1)))})"
    )
    return rng.choice([call, call, call, f"{call}[1..]", f"[u IN [1, 'x', NULL] | {call}]"])


@pytest.mark.cypher
def test_nothing_that_is_admitted_crashes_the_server(graph_db):
    db, rng, answered = graph_db, random.Random(3), 0
    for _ in range(1000):
        query = f"UNWIND [NULL, 1] AS u MATCH p = (a)-[r*0..1]->() RETURN {odd_call(rng, 3)}"
        params = [rng.choice(ODD_VALUES) for _ in range(query.count("%s"))]
        answered += outcome(db, db.run, query, params) is not None
    assert answered > 150


FIRST_CLAUSES = [
    "MATCH (a)", "MATCH (a:v)-[r]->(b)", "MATCH p = (a)-[r*0..2]->(b)", "MERGE (a:v {k: 1})",
    "OPTIONAL MATCH (a:w)-[r]->(b)", "CREATE p = (a:v)-[r:e]->(b:w)", "MATCH (a:v), (b:w)",
]  # fmt: skip
CLAUSES = [
    "OPTIONAL MATCH (a)-[s:f]->(c)", "WITH * MATCH (a)-[*]-(c)", "WITH * MATCH (c:v)", "WITH *",
    "WITH a AS b, b AS a", "WITH a, array_agg(b) AS l UNWIND l AS b", "UNWIND nodes(p) AS c",
    "WITH *, head(nodes(p)) AS c", "WITH * WHERE b IS NOT NULL", "WITH a, max(b.n) AS m",
    "CREATE (a)-[:e]->(b)", "CREATE (c:w {k: a.k})", "CREATE q = (c)-[:f]->(a)",
    "MERGE (a)-[:e]->(b)", "MERGE (a)-[:f]->(c:w {k: b.k}) ON MATCH SET a.x = 1",
    "MERGE (b {k: 1})", "SET a.x = b.k", "MERGE (c:w {k: a.k}) ON CREATE SET c += b", "SET a = b",
    "SET b += properties(r)", "SET r.x = 1", "WITH * MATCH (a {k: 1})-[r:e]->(b:w)",
    "WITH * MATCH (c {k: 3})", "OPTIONAL MATCH (b:w)<-[]-(a)", "WITH * MATCH ()-[r {n: 1}]->()",
    "WITH * WHERE exists((c:w {k: 3})<-[]-(a {k: 2}))", "WITH * MATCH (a {k: 1})",
    "WITH *, shortestpath((a)-[*]-(b)) AS q", "MERGE (b)<-[r:e]-(a)", "REMOVE b.k", "DELETE r",
    "DELETE b", "DETACH DELETE a", "DETACH DELETE p", "DETACH DELETE c", "WITH * LIMIT 1",
    "OPTIONAL MATCH (a {k: 1})-[]-(c)", "OPTIONAL MATCH (b {k: 2})-[s]->(c)", "WITH * MATCH (a)",
    "WITH * WHERE exists((a {k: 1})-[*1..2]->())", "WITH * MATCH (d:v {k: 1}), (c), (d)-[]->(a)",
    "MERGE (c:w {k: a.k}) SET c.x = b.k, c.y.z = 1", "MERGE (a)-[s:f]->(b) SET s += b, a.x = 1",
    "WITH * WHERE exists((a)-[*]-(b)) AND toLower(b.name) = 'bo' OR abs(a.name) > 1",
    "MERGE (c:w {k: 3}) SET a.x = b.k, r.x = 1", "MERGE (c:w {k: 8}) SET b += a, b.y['z'] = 1",
    "WITH * ORDER BY a.n DESC", "WITH a, collect(a.k) AS l",
]  # fmt: skip
LAST_CLAUSES = [
    "",
    "RETURN *",
    "RETURN a.k, labels(b)",
    "RETURN nodes(p), startNode(r)",
    "RETURN q",
    "RETURN count(a), size((b)-[*1..2]->())",
    "WITH * ORDER BY a.n RETURN a, a.k::int8 AS k, collect(a.n) ORDER BY size((a)-[]-()), k::int8",
]


def odd_clauses(rng):
    middle = rng.choices(CLAUSES, k=rng.randrange(1, 4))
    return " ".join([rng.choice(FIRST_CLAUSES), *middle, rng.choice(LAST_CLAUSES)])


@pytest.mark.cypher
@spilling_too
def test_no_run_of_clauses_that_is_admitted_crashes_the_server(graph_db):
    db, rng = graph_db, random.Random(4)
    answered = sum(outcome(db, db.run, odd_clauses(rng)) is not None for _ in range(600))
    assert answered > 60


PIECES = re.findall(r"\w+|%s|\S", " ".join(text for each in CHOICES.values() for text in each))
PIECES += """call { } next union let for yield filter explain ; ' " $$ /* -- \n :: .. * -> $1 $a |
    select on set_config create constraint property index assert graph if exists""".split(" ")  # noqa: SIM905


@settings(max_examples=1500)
@given(st.randoms(use_true_random=True))
def test_damaged_statements_raise_nothing_unexpected(rng):
    words = re.findall(r"%s|\w+|->|\.\.|::|\S", generate(rng)[0])
    for _ in range(rng.randrange(1, 4)):
        at = rng.randrange(len(words) + 1)
        words[at : at + rng.choice([0, 1, 2, 99])] = rng.choices(PIECES, k=rng.randrange(4))
    text = " ".join(words)
    for reader in dialect(), dialect("2.18", standard_strings=False):
        settings_named(reader.analyse_sent(text.encode()), None)
        with suppress(psycopg.ProgrammingError):
            reader.analyse(text, True)


def steps(text):
    """How many Python calls the analysis makes: a measure of cost that load cannot change."""
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        analyse(text, True)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize(
    ("start", "repeated", "end"),
    [
        ("", "SET app.k# = 'v';", ""),
        ("", "DO 'x#';", ""),
        ("MATCH (a) WHERE true", " AND x# IS NOT NULL", " RETURN a"),
        ("MATCH (a)", " OPTIONAL MATCH (a)-[*]->(b#) WITH a, b# AS a", " SET a.x = 1"),
        (
            "CREATE (a)",
            " WITH a MATCH (b# {k: 1}), (c#) WHERE c#.k = 1 DETACH DELETE b#",
            " RETURN a",
        ),
        ("CREATE (a) WITH a MATCH (b {k: 1})", ", (c# {k: 1})", " RETURN a"),
        ("MATCH (a) RETURN 0", " + toLower(a.x#) + %s", ""),
        ("RETURN 1", " UNION RETURN # NEXT RETURN 1", ""),
        ("MATCH (a) SET a.k = 1", ", a.k# = a.k#", ""),
        ("MATCH (a) SET a = ", "(", ""),
        ("SELECT ", "(a.", ""),
        ("RETURN ", "+", ""),
    ],
)
def test_cost_grows_no_faster_than_the_text(start, repeated, end):
    small, large = (
        steps(start + "".join(repeated.replace("#", str(n)) for n in range(size)) + end)
        for size in (150, 600)
    )
    assert large < 4.5 * small


def test_a_huge_insert_is_neither_tokenised_nor_copied():
    rows = b",".join(b"(%d, 'it''s; (return %d)', NULL)" % (n, n) for n in range(100_000))
    text = b"INSERT INTO t (a, b, c) VALUES " + rows
    tracemalloc.start()
    try:
        statement = analyse_sent(text)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (statement.text is text, statement.writes, statement.cypher) == (True, True, False)
    assert peak < len(text) / 2


ROWS = ["(1, 'a')", "(-2, 'it''s, (;')", "(3, NULL)", "(f1(4), E'\\\\')", "(5, ARRAY[1, 2])"]
SURPRISES = [
    "(f2(4), E'\\\\')", "(1, E'\\', (')", "(1, $$'$$)", '(1, "\'")', "(1, 1) /* ' */",
    "(1, 1); COMMIT; INSERT INTO t VALUES (1, 1)", "(set_config('a.b', 'c', false), 1)",
    "(1, 1) -- '\n", "((RETURN 1), 1)",
]  # fmt: skip


@settings(max_examples=25)
@given(st.randoms(use_true_random=True), st.sampled_from([", ", "; INSERT INTO t VALUES "]))
def test_skimming_misses_nothing(rng, separator):
    rows = rng.choices(ROWS, k=1500)
    for surprise in rng.sample(SURPRISES, 2):
        rows.insert(rng.randrange(len(rows)), surprise)
    text = ("INSERT INTO t VALUES " + separator.join(rows)).encode()

    def summary(skim):
        tokens = Tokens(text, True, skim)
        commands = commands_in(tokens, True)
        calls = {tokens.name(name) for command in commands for name in command.calls}
        return calls, {(each.kind, each.cypher, each.session_state) for each in commands}

    assert summary(skim=True) == summary(skim=False)


@pytest.mark.parametrize("start", ["", "SELECT * FROM ("])
def test_cypher_past_the_limit_is_refused(start):
    with pytest.raises(UnsafeStatement, match="at most 1 MiB"):
        bind(analyse(f"{start}RETURN [{'1, ' * (MAX_CYPHER_BYTES // 3)}1]", False), None, None)


@pytest.mark.parametrize(
    "write",
    [
        b"UPDATE t SET a = 1, b = 'x; COMMIT' WHERE id = %d;",
        b'DELETE FROM public."T" WHERE id = %d;\n',
        b"INSERT INTO t VALUES (%d, now());",
    ],
)
def test_a_script_of_plain_writes_is_skimmed_up_to_what_is_not_plain(write):
    half = b"".join(write % n for n in range(2000))
    words = Tokens(half + b"UPDATE t SET a = f(1) WHERE id = 1; COMMIT;" + half, True, True).words
    assert (len(words) < 100, words.count(b"commit"), words.count(b"f")) == (True, 1, 1)
