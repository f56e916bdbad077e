"""Each tenant keeps its own plans, and never gets another's."""

import subprocess
import uuid
from contextlib import suppress

import psycopg
import pytest
from psycopg import IsolationLevel

from agensgraph_pool.testing import PgBouncer, Proxy
from agensgraph_pool.testing._programs import find_pgbouncer
from tests.driving import ask, eventually, value

# `planned()` is worked out when a statement is planned, so its value tells one plan from another.
# It is written in C, as far as the pool can see, and so cannot be said to read a setting.
PLANNED = """CREATE FUNCTION planned() RETURNS float8 IMMUTABLE LANGUAGE internal AS 'drandom'"""
WHOSE_PLAN = "SELECT *, planned() FROM (MATCH (n:v) RETURN n.of) AS t"
TRIGGER = """CREATE TABLE audit (n int); CREATE TABLE item (n int, changed timestamptz);
CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF TG_OP = 'INSERT' AND NOT EXISTS (SELECT FROM public.audit seen WHERE seen.n = NEW.n) THEN
        INSERT INTO audit (n) VALUES (NEW.n);
    END IF;
    NEW.changed = now(); RETURN NEW; END $$;
CREATE TRIGGER stamp BEFORE INSERT ON item FOR EACH ROW EXECUTE FUNCTION stamp();
CREATE FUNCTION slug(text) RETURNS text IMMUTABLE LANGUAGE sql AS 'SELECT lower($1)'"""
WHOSE = """CREATE OR REPLACE FUNCTION whose() RETURNS jsonb LANGUAGE plpgsql %s AS $$
DECLARE x jsonb; BEGIN %s; RETURN x; END $$"""
MATCH = "MATCH (n:v) RETURN n.of INTO x"


def pgbouncer_prepares():
    version = subprocess.check_output([find_pgbouncer(), "--version"], text=True).split()[1]
    return [*map(int, version.split(".")[:2])] >= [1, 21]


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, server, dsn):
    """One server connection, which all borrows share."""
    if request.param == "direct":
        yield dsn
    else:
        settings = {"default_pool_size": 1}
        settings |= {"max_prepared_statements": 200} if pgbouncer_prepares() else {}
        with PgBouncer(server, "transaction", settings) as bouncer:
            yield bouncer.dsn_for(dsn)


@pytest.fixture
def keeps_plans(route, dsn):
    if route != dsn and not pgbouncer_prepares():
        pytest.skip("PgBouncer prepares statements from 1.21")


@pytest.fixture
def graphs(dsn, tenants):
    ask(dsn, f"DROP FUNCTION whose, sneak; {PLANNED}; {TRIGGER}")


@pytest.fixture
def roles(dsn):
    names = [f"r{uuid.uuid4().hex}" for _ in "ab"]
    ask(dsn, "; ".join(f"CREATE ROLE {name}" for name in names))
    return names


def by_query(conn, query):
    return conn.execute_query(query).records[0][0]


def by_cursor(conn, query):
    return conn.execute(query, prepare=True).fetchone()[0]


def by_executemany(conn, query):
    cursor = conn.cursor()
    cursor.executemany(query, [(), ()], returning=True)
    return cursor.fetchone()[0]


def by_script(conn, query):
    return conn.execute(query + "; SELECT").fetchone()[0]


WAYS = [by_query, by_cursor, by_executemany, by_script]


def as_option(pool, settings):
    return pool.connection(settings=settings)


class ByHand:
    def __init__(self, spelling):
        self.spelling = spelling

    def __call__(self, pool, settings):
        self.block, self.settings = pool.connection(), settings
        return self

    def __enter__(self):
        conn = self.block.__enter__()
        for name, it in self.settings.items():
            conn.execute(self.spelling.format(name, it))
        return conn

    def __exit__(self, *error):
        return self.block.__exit__(*error)


CHOICES = {
    "settings=": as_option,
    "SET": ByHand("SET {} = '{}'"),
    "SET LOCAL": ByHand("SET LOCAL {} = '{}'"),
    "set_config": ByHand("SELECT set_config('{}', '{}', true)"),
    "script": ByHand("SELECT; SET LOCAL {} = '{}'"),
    "function": ByHand("SELECT choose('{}', '{}')"),
}
CHOOSE = """CREATE FUNCTION choose(text, text) RETURNS text LANGUAGE sql
AS 'SELECT set_config($1, $2, true)'"""


def check_in_turn(pool, query, expected, ways=WAYS):
    """`expected` has pairs of settings and the answer under them, or the error."""
    for way in ways:
        for name, choice in CHOICES.items():
            for settings, answer in expected * 2:
                try:
                    with choice(pool, settings) as conn:
                        found = {way(conn, query) for _ in range(7 if way is by_query else 1)}
                except psycopg.Error as error:
                    found = {type(error)}
                assert found == {answer}, (way.__name__, name, settings)


def in_function(dsn, query):
    body = f"BEGIN RETURN ({query}); END"
    ask(dsn, f"CREATE FUNCTION inside() RETURNS text LANGUAGE plpgsql AS $${body}$$")
    return "SELECT inside()"


def as_it_is(dsn, query):
    return query


def in_cypher(dsn, query):
    """Behind a pooler only Cypher is prepared."""
    return f"{query} FROM (RETURN 1) AS one"


PLACES = [as_it_is, in_function, pytest.param(in_cypher, marks=pytest.mark.cypher)]


@pytest.mark.parametrize("place", PLACES)
def test_a_date_literal_is_read_in_each_borrowers_time_zone(keeping, dsn, route, place):
    ask(dsn, CHOOSE)
    query = place(dsn, "SELECT extract(epoch FROM '1970-01-02'::timestamptz)::int::text")
    zones = [({"timezone": "Asia/Tokyo"}, "54000"), ({"timezone": "UTC"}, "86400")]
    check_in_turn(keeping.open(route), query, [*zones, ({}, ask(dsn, query))])


@pytest.mark.parametrize("place", PLACES)
def test_usage_on_a_schema_is_checked_for_each_role(keeping, dsn, route, roles, place):
    ask(dsn, f"{CHOOSE}; CREATE SCHEMA vault; GRANT USAGE ON SCHEMA vault TO {roles[0]}")
    ask(dsn, "CREATE TABLE vault.t AS SELECT 'gold' AS x; GRANT SELECT ON vault.t TO PUBLIC")
    query = place(dsn, "SELECT (SELECT x FROM vault.t)")
    refused = psycopg.errors.InsufficientPrivilege
    expected = [({"role": roles[0]}, "gold"), ({"role": roles[1]}, refused)]
    check_in_turn(keeping.open(route), query, expected)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("body", ["current_setting('app.tenant')", "at_one_remove()"])
def test_an_immutable_function_gives_each_tenant_its_own_value(keeping, dsn, route, place, body):
    pool = keeping.open(route)
    read = "RETURNS text LANGUAGE plpgsql AS $$ BEGIN RETURN %s; END $$"
    ask(dsn, f"{CHOOSE}; CREATE FUNCTION at_one_remove() {read}" % "current_setting('app.tenant')")
    ask(dsn, f"CREATE FUNCTION tenant() {read} IMMUTABLE" % body)
    expected = [({"app.tenant": name}, name) for name in "ab"]
    check_in_turn(pool, place(dsn, "SELECT tenant()"), expected)


@pytest.mark.parametrize(
    "body",
    ["테넌트('app.tenant')", """"The ""tenant""\"('app.tenant')""", "@# 'app.tenant'", None],
)
def test_so_does_one_that_hides_how_it_reads_the_setting(keeping, dsn, route, body):
    pool = keeping.open(route)
    for name in "테넌트", '"The ""tenant"""', "plain":
        read = "STABLE LANGUAGE sql AS 'SELECT current_setting($1)'"
        ask(dsn, f"CREATE FUNCTION {name}(text) RETURNS text {read}")
    ask(dsn, "CREATE OPERATOR @# (RIGHTARG = text, FUNCTION = plain)")
    source = f"plpgsql AS $$ BEGIN RETURN {body}; END $$"
    source = source if body else "internal AS 'show_config_by_name'"
    ask(dsn, f"CREATE FUNCTION tenant(text) RETURNS text IMMUTABLE LANGUAGE {source}")
    for name in "ab" * 8:
        answer = pool.execute_query("SELECT tenant('app.tenant')", settings={"app.tenant": name})
        assert answer.scalar() == name


@pytest.mark.parametrize("literal", ["'1970-01-02'", "'Jan 2 1970'", "$d$19700102$d$", "'today'"])
def test_a_new_function_keeps_no_time_zone_for_a_borrower_who_sets_none(
    keeping, dsn, route, literal
):
    first, second = keeping.open(route), keeping.open(route)
    query = in_function(dsn, f"SELECT extract(epoch FROM {literal}::timestamptz)::text")
    with first.connection(settings={"timezone": "Asia/Kathmandu"}) as conn:
        assert by_executemany(conn, query) != ask(dsn, query)
    for pool in (second, first):
        assert pool.execute_query(query).records == [(ask(dsn, query),)]


@pytest.mark.parametrize("way", [by_executemany, by_script, by_query])
@pytest.mark.parametrize("then", ["", " / 0"])
def test_a_time_zone_that_the_pool_never_saw_reaches_no_other_borrower(
    keeping, dsn, route, way, then
):
    ask(dsn, CHOOSE)
    query = in_function(dsn, "SELECT extract(epoch FROM '1970-01-02'::timestamptz)::int::text")
    pool = keeping.open(route)
    with suppress(psycopg.DataError), pool.connection() as conn:
        way(conn, f"SELECT choose('timezone', 'Asia/Kathmandu'), inside()::int{then}")
    assert pool.execute_query(query).scalar() == ask(dsn, query)


@pytest.mark.parametrize("choose_by", [by_query, by_executemany])
@pytest.mark.parametrize("is_same_borrow", [False, True])
def test_nor_does_it_outlast_its_transaction(keeping, dsn, route, choose_by, is_same_borrow):
    ask(dsn, CHOOSE)
    epoch = "SELECT extract(epoch FROM '1970-01-02'::timestamptz)::int::text"
    ask(dsn, f"CREATE VIEW quiet AS {in_function(dsn, epoch)}")
    pool, usual = keeping.open(route), ask(dsn, epoch)
    with pool.connection() as conn:
        choose_by(conn, "SELECT choose('timezone', 'Asia/Kathmandu')")
        assert by_executemany(conn, "TABLE quiet") != usual
        conn.commit()
        assert not is_same_borrow or by_executemany(conn, "TABLE quiet") == usual
    assert pool.execute_query("TABLE quiet").scalar() == usual


def test_a_time_zone_that_a_view_sets_reaches_no_other_borrower(keeping, dsn, route):
    ask(dsn, "CREATE VIEW east AS SELECT set_config('timezone', 'Asia/Kathmandu', true)")
    query, pool = "SELECT '1970-01-02'::timestamptz", keeping.open(route)
    with pool.connection() as conn:
        conn.execute("TABLE east")
        assert by_cursor(conn, query) != ask(dsn, query)
    with pool.connection() as conn:
        assert by_cursor(conn, query) == ask(dsn, query)


def test_a_schema_that_is_closed_later_is_checked_for_each_role(keeping, dsn, route, roles):
    ask(dsn, f"CREATE SCHEMA vault; GRANT USAGE ON SCHEMA vault TO PUBLIC, {roles[0]}")
    ask(dsn, "CREATE TABLE vault.t AS SELECT 'gold' AS x; GRANT SELECT ON vault.t TO PUBLIC")
    query, pool = in_function(dsn, "SELECT x FROM vault.t"), keeping.open(route)
    ask(dsn, "REVOKE USAGE ON SCHEMA vault FROM PUBLIC")
    assert pool.execute_query(query, settings={"role": roles[0]}).scalar() == "gold"
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        pool.execute_query(query, settings={"role": roles[1]})


@pytest.mark.cypher
def test_allow_null_properties_is_each_borrowers_own(keeping, dsn, route, graph):
    ask(dsn, CHOOSE)
    query = "SELECT m::text FROM (RETURN {a: null} AS m) AS t"
    expected = [({"allow_null_properties": "on"}, '{"a": null}'), ({}, "{}")]
    check_in_turn(keeping.open(route, graph=graph), query, expected)


def test_a_parameter_takes_the_enum_of_each_tenants_schema(keeping, dsn, route):
    for name in "ab":
        ask(
            dsn,
            f"CREATE SCHEMA {name}; CREATE TYPE {name}.mood AS ENUM ('ok'); "
            f"CREATE TABLE {name}.t AS SELECT '{name}' AS of, 'ok'::{name}.mood AS mood",
        )
    ask(dsn, CHOOSE)
    pool = keeping.open(route)
    for choice in CHOICES.values():
        for name in "abab":
            with choice(pool, {"search_path": name}) as conn:
                for _ in range(7):
                    assert value(conn, "SELECT of FROM t WHERE mood = %s", ["ok"]) == name


@pytest.mark.cypher
def test_plans_outlast_other_tenants_triggers_and_errors(
    keeping, dsn, route, graphs, keeps_plans, roles
):
    def plan_of(graph, user):
        role, zone = (roles[0], "UTC") if graph == "a" else (roles[1], "Asia/Tokyo")
        settings = {"app.user": user, "role": role, "timezone": zone}
        with pool.connection(graph=graph, settings=settings) as conn:
            conn.execute("INSERT INTO item VALUES (%s)", [user])
            whose, plan = conn.execute_query(WHOSE_PLAN).records[0]
            if not conn.shares_server:
                conn.cursor().executemany("INSERT INTO item VALUES (%s)", [[1], [2]])
        assert whose == graph
        return plan

    ask(dsn, "GRANT USAGE ON SCHEMA a, b TO PUBLIC; GRANT ALL ON a.v, b.v, item, audit TO PUBLIC")
    pool = keeping.open(route)
    plan_of("a", 0)  # A text with no parameters is prepared at its second use.
    first = {graph: plan_of(graph, 0) for graph in "ab"}
    for user in range(1, 6):
        pytest.raises(psycopg.DataError, pool.execute_query, "SELECT 1 / 0")
        assert {graph: plan_of(graph, user) for graph in "ab"} == first


@pytest.mark.cypher
def test_plans_are_kept_again_after_a_function_has_come_and_gone(
    keeping, dsn, route, graphs, keeps_plans
):
    def are_kept():
        plans = [pool.execute_query(WHOSE_PLAN, graph=graph).records[0] for graph in "ababab"]
        return plans[2:4] == plans[4:]

    pool = keeping.open(route)
    ask(dsn, WHOSE % ("", MATCH))
    assert not are_kept()
    ask(dsn, WHOSE % ("", "x = 'true'"))
    eventually(are_kept)


@pytest.mark.cypher
def test_plans_outlast_a_tenant_chosen_inside_the_transaction(keeping, route, graphs, keeps_plans):
    pool, plans = keeping.open(route), {"a": set(), "b": set()}
    for user, graph in enumerate("aababab"):
        with pool.connection() as conn:
            conn.execute(f"SET LOCAL app.user_id = {user}")
            conn.graph(graph)
            whose, plan = conn.execute_query(WHOSE_PLAN).records[0]
        plans[whose].update([plan][:user])
    assert [len(each) for each in plans.values()] == [1, 1]


@pytest.mark.cypher
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("autocommit", [False, True])
def test_a_function_that_another_client_creates_never_reads_the_last_graph(
    keeping, dsn, route, graphs, way, autocommit
):
    pool = keeping.open(route, autocommit=autocommit)
    ask(dsn, WHOSE % ("", "x = '0'"))
    for graph in "aba":
        with pool.connection(graph=graph) as conn:
            assert way(conn, "SELECT whose()") == 0
    ask(dsn, WHOSE % ("SET search_path = public", MATCH))
    for graph in "abab":
        with pool.connection(graph=graph) as conn:
            assert way(conn, "SELECT whose()") == graph


@pytest.mark.cypher
@pytest.mark.parametrize("level", [IsolationLevel.READ_COMMITTED, IsolationLevel.REPEATABLE_READ])
def test_nor_does_one_that_is_created_during_the_transaction(keeping, dsn, route, graphs, level):
    with keeping.open(route).connection(graph="a") as conn:
        conn.set_isolation_level(level)
        conn.execute("SELECT 1")
        ask(dsn, WHOSE % ("", MATCH))
        conn.execute("SELECT FROM item")  # Taking a lock makes the session hear of the function.
        for graph in "aba":
            conn.graph(graph)
            assert value(conn, "SELECT whose()") == graph


@pytest.mark.cypher
@pytest.mark.parametrize(
    "body",
    [
        "Match/**/(n:v) RETURN n.of INTO x",
        "OPTIONAL MATCH\n  p=(n:v) RETURN n.of INTO x",
        "SELECT of INTO x FROM (LOAD FROM one AS o MATCH -- of\n (n:v) RETURN n.of) AS t",
        "MERGE (n:v) RETURN n.of INTO x",
        "SELECT * INTO x FROM (RETURN CASE WHEN exists((:v {of: 'a'})) THEN 'a' ELSE 'b' END) t",
        "SELECT w INTO x FROM (RETURN ['b', 'a'][size((:v {of: 'a'}))] AS w) t",
        "SELECT * INTO x FROM in_sql()",
    ],
)
def test_cypher_is_found_in_a_function_however_it_is_written(keeping, dsn, graphs, body):
    ask(dsn, "CREATE TABLE one AS SELECT 1")
    if "in_sql" in body:
        sql = "SELECT * FROM (MATCH (n:v) RETURN n.of) t"
        function = f"FUNCTION in_sql() RETURNS SETOF jsonb STABLE LANGUAGE sql AS '{sql}'"
        ask(dsn, f"SET graph_path = a; CREATE {function}")
    ask(dsn, WHOSE % ("", body))
    pool = keeping.open(dsn)
    for graph in "abab":
        assert pool.execute_query("SELECT whose()", graph=graph).records == [(graph,)]


@pytest.mark.cypher
@pytest.mark.parametrize(
    "right", ["SELECT ON pg_proc, pg_foreign_table", "USAGE ON LANGUAGE plpgsql"]
)
def test_a_database_that_withholds_rights_leaves_every_tenant_right(keeping, dsn, tenants, right):
    ask(dsn, f"REVOKE {right} FROM PUBLIC")
    ask(dsn, "GRANT USAGE ON SCHEMA a, b TO PUBLIC; GRANT SELECT ON a.v, b.v TO PUBLIC")
    pool = keeping.open(dsn)
    for graph in "abab":
        with pool.connection(graph=graph, settings={"role": "pg_monitor"}) as conn:
            assert value(conn, "SELECT whose()") == graph


@pytest.mark.cypher
def test_a_change_of_tenant_costs_no_round_trip(keeping, dsn, graphs):
    with Proxy(dsn) as proxy:
        pool, trips = keeping.open(proxy.dsn), []
        for user, graph in enumerate("ab" * 5):
            before = proxy.round_trips
            pool.execute_query(WHOSE_PLAN, graph=graph, settings={"app.user": user})
            trips.append(proxy.round_trips - before)
    assert sorted(trips)[-3] == 1  # A stalled machine lets a connection rest, and it is pinged.


@pytest.mark.cypher
def test_a_new_connection_plans_a_traversal_six_times(keeping, route, graphs, keeps_plans):
    query = "SELECT planned() FROM (MATCH (n:v) WHERE n.of = %s RETURN n) AS t"
    pool = keeping.open(route, graph="a")
    assert len({pool.execute_query(query, ["a"]).records[0] for _ in range(20)}) == 6


def test_the_oldest_go_first_but_the_slow_last_and_all_tenants_share_a_bound(keeping, dsn):
    prepared = "SELECT array_agg(statement) FROM pg_prepared_statements WHERE statement ~ 'AS as_'"
    pool = keeping.open(dsn)

    def run(memory, *queries):
        with pool.connection(settings={"work_mem": memory}) as conn:
            conn.prepared_max = 5
            for query in queries:
                conn.execute(query, prepare=True)
            return conn.execute(prepared, prepare=False).fetchone()[0]

    slow = "SELECT pg_sleep(0.5) AS as_slow"
    kept = run(100, slow, *(f"SELECT 1 AS as_{n}" for n in range(20)))
    assert len(kept) == 5
    assert {slow, "SELECT 1 AS as_19"} <= set(kept)
    for memory in range(101, 108):
        kept = run(memory, *(f"SELECT 1 AS as_{n}" for n in range(5)))
    assert len(kept) == 20


@pytest.mark.parametrize("setup", [{}, {"setup": lambda conn: None}])
def test_a_borrower_gets_the_idle_connection_that_has_its_plans(keeping, dsn, setup):
    def pid(conn):
        return value(conn, "SELECT pg_backend_pid()")

    pool, tenants = keeping.open(dsn, 2, **setup), [{"work_mem": "5MB"}, {"work_mem": "6MB"}]
    with pool.connection(settings=tenants[0]) as a, pool.connection(settings=tenants[1]) as b:
        pids = [pid(a), pid(b)]
    for n in (0, 1, 1, 0, 1):
        with pool.connection(settings=tenants[n]) as conn:
            assert pid(conn) == pids[n]


@pytest.mark.cypher
@pytest.mark.parametrize("change", ["ALTER TABLE item ADD more int", "DEALLOCATE ALL"])
def test_a_statement_that_went_stale_is_prepared_again(keeping, route, graphs, change):
    query = "SELECT * FROM (MATCH (n:v) WHERE n.of = %s RETURN n.of) AS t LEFT JOIN item ON true"
    pools = [keeping.open(route, graph="a") for _ in range(2)]
    for pool in pools:
        assert pool.execute_query(query, ["a"]).keys == ["of", "n", "changed"]
    ask(route, change)
    for pool in [*pools, keeping.open(route, graph="a")] * 2:
        assert len(pool.execute_query(query, ["a"]).keys) == (4 if "more" in change else 3)


NEW_ENUM = """ALTER TYPE digit RENAME TO old; CREATE TYPE digit AS ENUM ('1', '3000000000');
ALTER TABLE row ALTER d TYPE digit USING d::text::digit; DROP TYPE old"""


@pytest.mark.parametrize("cypher", [False, pytest.param(True, marks=pytest.mark.cypher)])
@pytest.mark.parametrize(
    ("before", "change"),
    [
        ("digit", NEW_ENUM),
        ("digit", "ALTER TABLE row ALTER d TYPE text"),
        ("int", "ALTER TABLE row ALTER d TYPE bigint"),
    ],
)
def test_a_parameter_fails_at_most_once_after_its_column_has_changed_type(
    keeping, dsn, route, graph, before, change, cypher
):
    ask(dsn, f"CREATE TYPE digit AS ENUM ('1'); CREATE TABLE row (d {before})")
    query = "SELECT count(*) FROM row" + ", (MATCH (n) RETURN 1) AS t" * cypher + " WHERE d = %s"
    pool = keeping.open(route, graph=graph)
    tenants = [{"timezone": zone} for zone in ("UTC", "Asia/Kathmandu")]
    for settings in tenants * 8:
        pool.execute_query(query, ["1"], settings=settings)
    ask(dsn, change)
    with suppress(psycopg.Error):
        pool.execute_query(query, ["3000000000"], settings=tenants[0])
    for settings in tenants * 8:
        assert pool.execute_query(query, ["3000000000"], settings=settings).scalar() == 0
