"""The guards use the indexes that the bare server uses, and what they store can be restored."""

# ruff: noqa: E501 (a statement reads best on one line)

import re
import subprocess
from itertools import product
from pathlib import Path

import psycopg
import pytest

from agensgraph_pool import ConnectionPool
from agensgraph_pool._query import explain_error
from agensgraph_pool.errors import UnsafeStatement
from tests.query.client import Client, analyse

pytestmark = pytest.mark.cypher

PEOPLE = """
    UNWIND range(1, 3000)::jsonb AS i CREATE (:p {id: i, email: 'U' + toString(i), l: [i]});
    MATCH (a:p) WITH a MATCH (b:p {id: a.id + 1}) CREATE (a)-[:k]->(b);
    CREATE VLABEL log; CREATE PROPERTY INDEX by_id ON p (id); ANALYZE
"""
WRITE = "CREATE (:log) WITH 1 AS x "


def rows_read(db, query, params=None):
    """The most rows that any step of the plan gave or dropped."""
    plan = "\n".join(db.column("EXPLAIN (ANALYZE, TIMING off, COSTS off) " + query, params))
    counts = re.findall(r"rows=(\d+) loops=(\d+)|Filter: (\d+)$", plan, re.MULTILINE)
    return max(int(dropped or int(rows) * int(loops)) for rows, loops, dropped in counts)


@pytest.mark.parametrize("maker", ["bare", "run"])
def test_an_index_on_a_function_is_used_whoever_made_it(db, maker):
    db.conn.execute(PEOPLE)
    for key in (
        "toLower(email)",
        "abs(id)",
        "toUpper(trim(email))",
        "replace(email, 'U', 'v')",
        "head(l)",
    ):
        getattr(db, maker)(f"CREATE PROPERTY INDEX ON p (({key}))")
    db.conn.execute("ANALYZE; SET random_page_cost = 1")
    for condition, value in [
        ("toLower(p.email) = %s", "u7"),
        ("toLower(p.email) = toLower(%s) AND p.id > 0", "U7"),
        ("toLower(p.email) IN %s", ["u7"]),
        ("%s = toUpper(trim(p.email)) OR abs(p.id) < 0", "U7"),
        ("abs(p.id) = %s", 7),
        ("replace(p.email, 'U', 'v') = %s", "v7"),
        ("head(p.l) = %s", 7),
    ]:
        query = f"MATCH (p:p) WHERE {condition} RETURN p.id"
        assert db.column(query, [value]) == [7]
        assert rows_read(db, query, [value]) < 10, condition


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("coalesce(toLower(#email), '')", "u7"),
        ("abs(#id + 1)", 8),
        ("length(#email)", 2),
    ],
)
def test_any_other_guarded_expression_uses_the_pools_own_index(db, key, value):
    db.conn.execute(PEOPLE)
    db.run(f"CREATE PROPERTY INDEX ON p (({key.replace('#', '')}))")
    db.conn.execute("ANALYZE")
    assert rows_read(db, f"MATCH (p:p) WHERE {key.replace('#', 'p.')} = %s RETURN p", [value]) < 10


def test_an_index_on_text_serves_a_batch_of_lookups(db):
    db.conn.execute(f"{PEOPLE}; CREATE PROPERTY INDEX ON p ((lower(email::text))); ANALYZE")
    db.conn.execute("SET random_page_cost = 1")
    lookup = "UNWIND %s AS e MATCH (p:p) WHERE lower(p.email::text) = e::text RETURN p"
    assert rows_read(db, lookup, [["u1", "u2"]]) == 2


@pytest.mark.parametrize("join", ["nestloop", "hashjoin", "mergejoin"])
def test_no_join_computes_a_key_before_its_type_is_tested(db, join):
    db.conn.execute(f"""{PEOPLE}; CREATE PROPERTY INDEX ON p (email); CREATE (:log {{k: 1, name: 7}});
        ANALYZE; SET enable_nestloop = off; SET enable_hashjoin = off; SET enable_mergejoin = off;
        SET enable_{join} = on; SET jit = off""")
    for start, condition in product(
        [
            "MATCH (a:log), (p:p)",
            "MATCH (a:log) OPTIONAL MATCH (p:p)",
            "MATCH (p:p) OPTIONAL MATCH (a:log)",
            "MATCH (a:log) SET a.x = 1 WITH a MATCH (p:p)",
            "CREATE (:w) WITH 1 AS x MATCH (a:log {k: 1}), (p:p)",
            "CREATE (:w) WITH 1 AS x MATCH (a:log) MATCH (p:p)",
        ],
        [
            "p.email = toUpper(a.name)",
            "p.email = toUpper(a.name) OR p.id = 0",
            "toUpper(a.name) = 'U1' AND p.email = 'U1'",
            "toUpper(a.name) IN %s",
            "p.email = replace(a.name, 'x', 'y')",
        ],
    ):
        query, params = (
            f"{start} WHERE {condition} RETURN count(p.id + a.k)",
            [["U1"]][: "%s" in condition],
        )
        try:
            assert db.value(query, params) == 0
        except psycopg.Error as error:
            assert "not a string" in str(explain_error(error)), query


def test_an_index_serves_a_function_in_a_join_and_a_sort_of_text(db):
    db.conn.execute(PEOPLE)
    db.run("CREATE PROPERTY INDEX ON p ((toLower(email)))")
    db.run("CREATE PROPERTY INDEX ON p ((lower(email::text)))")
    db.conn.execute("ANALYZE; SET enable_hashjoin = off; SET enable_mergejoin = off")
    assert rows_read(db, "UNWIND ['u1'] AS e MATCH (p:p) WHERE toLower(p.email) = e RETURN p") == 1
    assert rows_read(db, "MATCH (p:p) WITH p ORDER BY lower(p.email::text) LIMIT 1 RETURN p") == 1


@pytest.mark.parametrize(
    "made",
    [
        'CREATE UNIQUE PROPERTY INDEX "i" ON "p" ("abs", "trim")',
        'CREATE CONSTRAINT "c" ON "p" ASSERT "length" IS UNIQUE',
    ],
)
def test_what_djangos_operations_make_holds_no_guard(made):
    assert analyse(made, False).text == made.encode()


def test_a_guarded_statement_reads_no_more_than_it_must(db):
    db.conn.execute(PEOPLE)
    for query in [
        "MATCH (p:p) RETURN max(p.id)",
        "MATCH (p:p) WITH min(p.id) AS a, max(p.id) AS b RETURN b - a",
        "MATCH (p:p {id: 1}) RETURN exists((p)-[:k*]->())",
        "MATCH (p:p {id: 1}), (q:p {id: 4}) RETURN exists((p)-[:k*]-(q))",
        "MATCH (p:p {id: 1}) RETURN exists((p)-[:k*1..6]->(:p {id: 3}))",
        WRITE + "MATCH (p:p) RETURN p.id SKIP 2 LIMIT 5",
        WRITE + "MATCH (p:p) MATCH (q:p) WHERE p.id = 1 AND q.id = 2 RETURN p.id, q.id",
        WRITE + "MATCH (p:p) MATCH (p)-[:k]->(q) WHERE p.id = 1 RETURN q.id",
        WRITE + "MATCH (p:p) WITH p WHERE p.id = 1 RETURN p",
    ]:
        assert rows_read(db, query) < 20, query


@pytest.mark.parametrize("condition", ["NOT p.id IN %s", "i IN %s", "i::int8 IN %s"])
def test_a_long_list_after_in_is_hashed(db, condition):
    db.conn.execute(PEOPLE)
    query = f"EXPLAIN MATCH (p:p) WITH p, p.id AS i WHERE {condition} RETURN count(p)"
    assert re.search("hashed SubPlan|Hash|Index", "".join(db.column(query, [[*range(1000)]])))


def test_a_read_after_a_write_locks_no_other_vertex_label(db):
    db.conn.execute("".join(f"CREATE VLABEL l{n};" for n in range(20)))
    with db.conn.transaction():
        db.run("CREATE (:l0) WITH 1 AS x MATCH (n:l0) RETURN n")
        locked = db.column(
            "SELECT relation::regclass::text FROM pg_locks WHERE pid = pg_backend_pid()"
        )
    assert {each for each in locked if re.search(r"\.l\d+$", each or "")} == {"moviekb.l0"}


KEYS = [
    *("toLower(a)", "toUpper(trim(a.b))", "toLower(a + b)", "replace(a, 'x', 'y')", "left(a, 2)"),
    *("abs(n)", "floor(n + 1)", "length(a)", "reverse(a)", "head(l)", "toStringOrNull(a)"),
    *("n / 2.0", "n::float8 / 2", "l[-1]", "coalesce(head(l), 1)"),
]
DEFINITIONS = [
    "CREATE UNIQUE PROPERTY INDEX ON {} (({}))",
    "CREATE PROPERTY INDEX ON {} (k, ({})) WHERE k > 1 OR k < 0;",
    "CREATE CONSTRAINT ON {} ASSERT {} IS UNIQUE",
    "CREATE CONSTRAINT ON {} ASSERT {} IS NOT NULL",
]
STORED = """
    SELECT indrelid::regclass::text FROM pg_index WHERE indexprs IS NOT NULL
    UNION ALL SELECT conrelid::regclass::text FROM pg_constraint
    WHERE contype = 'c' AND conrelid > 0
"""


def restored(server, dsn):
    copy = server.create_database(None)
    dump = subprocess.run([server.programs / "pg_dump", dsn], capture_output=True, check=True)
    subprocess.run(
        [server.programs / "psql", copy], input=dump.stdout, capture_output=True, check=True
    )
    return Client(copy, "moviekb")


def test_what_the_bare_server_can_store_and_restore_so_can_the_pool(db, server, dsn):
    cases = [(each, key) for each in DEFINITIONS for key in KEYS]
    for number, (definition, key) in enumerate(cases):
        for maker in "bare", "run":
            db.conn.execute(f"CREATE VLABEL {maker}{number}")
            try:
                getattr(db, maker)(definition.format(f"{maker}{number}", key))
            except psycopg.Error:
                continue
    copy = restored(server, dsn)
    with copy.conn:
        for each in db, copy:
            labels = {name.removeprefix("moviekb.") for name in each.column(STORED)}
            assert len(labels) > 50
            lost = [
                case
                for n, case in enumerate(cases)
                if f"bare{n}" in labels and f"run{n}" not in labels
            ]
            assert lost == []


def test_the_manuals_cure_gives_a_restored_graph_its_default_properties(db, server, dsn):
    db.run("CREATE (:v)-[:e]->(:v)")
    copy = restored(server, dsn)
    with copy.conn:
        for label in "ag_vertex", "ag_edge":
            copy.run(
                f"ALTER TABLE moviekb.{label} ALTER properties SET DEFAULT jsonb_build_object()"
            )
        assert copy.value("CREATE (a:v)-[r:e]->(:v) RETURN [properties(a), properties(r)]") == [
            {},
            {},
        ]


def test_no_value_under_an_index_or_a_constraint_crashes_the_server(db):
    db.run("CREATE (:v {name: 1984}), (:w)")
    db.run("CREATE UNIQUE PROPERTY INDEX ON v ((toLower(name)))")
    db.run("CREATE PROPERTY INDEX ON v ((abs(name)))")
    db.run("UNWIND [7, true, [1], {}, 'Ann'] AS name CREATE (:v {name: name})")
    db.conn.execute("ANALYZE")
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.run("CREATE (:v {name: 'ANN'})")
    db.run("CREATE CONSTRAINT ON w ASSERT toLower(name) IS UNIQUE")
    db.run("CREATE CONSTRAINT ON w ASSERT abs(n) > 0")
    for properties, cause in ({"name": 1984}, "not a string"), ({"n": "x"}, "needs a number"):
        with pytest.raises(psycopg.Error) as raised:
            db.run("CREATE (:w %s)", [properties])
        assert cause in str(explain_error(raised.value))
    with pytest.raises(UnsafeStatement, match="index's WHERE"):
        db.run("CREATE PROPERTY INDEX ON v (k) WHERE toLower(name) = 'x'")


def test_a_view_that_the_pool_makes_can_be_restored(db):
    db.run("CREATE (:v {name: 'Ann'})")
    view = "CREATE OR REPLACE VIEW names AS SELECT {} AS x FROM (MATCH (v:v) RETURN {} AS x) AS t"
    with pytest.raises(UnsafeStatement, match=r"string-argument .* compute in its SQL"):
        db.run(view.format("x", "toLower(properties(v) -> 'name')"))
    for sql, cypher in ("lower(x ->> 'name')", "properties(v)"), ("x::text", "rand() < 2"):
        db.run(view.format(sql, cypher))
        db.conn.execute(
            "CREATE OR REPLACE VIEW again AS " + db.value("SELECT pg_get_viewdef('names')")
        )
        assert db.column("TABLE again") == db.column("TABLE names")


# What version 0.2.0 sent for `CREATE UNIQUE PROPERTY INDEX by_email ON p ((toLower(email)))`, and so on.
OLD_KEY = """toLower(btrim(coalesce(jsonb_path_query_first([(email)],
    'strict $[0] ? (@.type() == "string" || @ == null)', {}, true), 7023542804), '')::jsonb)"""
OLD_NUMBER = """abs([jsonb_path_query_first([(id)],
    'strict $[0] ? (@.type() == "number" || @ == null || $"abs() needs a number" == 1)', {}, false)][0])"""


def upgrade_steps():
    """The changelog's query that finds them, and its statements that replace them."""
    text = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    section = text.partition("# Replacing the indexes of 0.2.0")[2]
    find, steps = re.findall(r"```sql\n(.*?)```", section, re.DOTALL)[:2]
    return find, steps.split(";")[:-1]


def test_the_indexes_of_0_2_0_hold_until_the_changelogs_steps_replace_them(db, server, dsn):
    def assert_unique(db):
        for twin in "(:person {email: 'u7'})", "(:account {login: 'u7'})":
            with pytest.raises(psycopg.IntegrityError):
                db.run("CREATE " + twin)

    login = OLD_KEY.replace("email", "login")
    db.conn.execute(f"""{PEOPLE.replace(":p", ":person").replace("ON p", "ON person")};
        CREATE (:account {{login: 'U7'}});
        CREATE UNIQUE PROPERTY INDEX by_email ON person (({OLD_KEY}));
        CREATE PROPERTY INDEX by_size ON person (({OLD_NUMBER}));
        CREATE CONSTRAINT one_login ON account ASSERT {login} IS UNIQUE;
        CREATE CONSTRAINT has_login ON account ASSERT {login} <> ''""")
    assert_unique(db)
    with pytest.raises(psycopg.Error) as raised:
        db.run("CREATE (:person {email: 7})")
    assert "not a string" in str(explain_error(raised.value))
    find, steps = upgrade_steps()
    assert sorted(row[1:] for row in db.run(find).records) == [
        ("has_login", True),
        ("moviekb.by_email", False),
        ("moviekb.by_size", False),
        ("one_login", True),
    ]
    with ConnectionPool(dsn, graph="moviekb", kwargs={"autocommit": True}) as pool:
        for step in [
            *steps,
            "CREATE PROPERTY INDEX by_size_new ON person ((abs(id)))",
            "DROP PROPERTY INDEX by_size",
            "CREATE CONSTRAINT has_login_new ON account ASSERT toLower(login) <> ''",
            "DROP CONSTRAINT has_login ON account",
        ]:
            pool.execute_query(step)
            assert_unique(db)
    assert db.run(find).records == []
    assert rows_read(db, "MATCH (p:person) WHERE toLower(p.email) = 'u7' RETURN p") == 1
    copy = restored(server, dsn)
    with copy.conn:
        assert_unique(copy)
        copy.run("DROP PROPERTY INDEX by_email_new")
