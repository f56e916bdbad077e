import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agensgraph_pool import ConnectionPool, errors
from agensgraph_pool.scope import Scope, Tenant
from agensgraph_pool.testing import PgBouncer
from tests.driving import ask, value

ROWS = "SELECT array_agg(tenant ORDER BY tenant) FROM note"
EVERYONE = ["north", "south"]


@pytest.fixture
def role(dsn):
    """A role that sees only the notes of the tenant in `app.tenant`."""
    name = f"r{uuid.uuid4().hex}"
    ask(
        dsn,
        f"""CREATE ROLE {name}; CREATE TABLE note (tenant text); GRANT ALL ON note TO {name};
        INSERT INTO note VALUES ('north'), ('south'); ALTER TABLE note ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON note USING (tenant = current_setting('app.tenant'))""",
    )
    return name


@pytest.fixture(params=["direct", "pgbouncer"])
def route(request, server, dsn):
    with ExitStack() as stack:
        pooled = request.param == "pgbouncer"
        yield stack.enter_context(PgBouncer(server)).dsn_for(dsn) if pooled else dsn


def test_settings_survive_whatever_undoes_a_transaction(keeping, route, role):
    pool = keeping.open(route)
    with pool.connection(settings={"role": role, "app.tenant": "north"}) as conn:
        for undo in (conn.rollback, conn.commit, conn.rollback):
            assert value(conn, ROWS) == ["north"]
            undo()
        with pytest.raises(psycopg.DataError), conn.transaction():
            conn.execute("SELECT 1 / 0")
        assert value(conn, ROWS) == ["north"]
        conn.detach(commit=False)
        pytest.raises(psycopg.DataError, conn.execute, "SELECT 1 / 0")
        assert list(conn.stream(ROWS)) == [(["north"],)]
    assert pool.execute_query(ROWS).records == [(EVERYONE,)]


def test_settings_merge_by_name_and_those_dropped_go_back_to_the_pools(keeping, route, role):
    pool = keeping.open(route, configure=lambda conn: conn.execute("SET work_mem = '9MB'"))
    with pool.connection(settings={"role": role, "app.tenant": "north", "work_mem": 64}) as conn:
        assert value(conn, "SHOW work_mem") == "64kB"
        with conn.transaction(force_rollback=True):
            conn.settings = {"app.tenant": "south"}
            assert value(conn, ROWS) == ["south"]
        assert value(conn, ROWS) == ["south"]
        with pytest.raises(TypeError):
            conn.settings["role"] = "postgres"
        conn.use_tenant(Tenant())
        assert [value(conn, ROWS), value(conn, "SHOW work_mem")] == [EVERYONE, "9MB"]


def test_settings_leave_the_isolation_level_open(keeping, route, role):
    with keeping.open(route).connection(settings={"role": role, "app.tenant": "north"}) as conn:
        conn.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        assert value(conn, "SHOW transaction_isolation") == "serializable"
        assert value(conn, ROWS) == ["north"]


def test_nothing_runs_under_a_role_that_the_server_refuses(keeping, route, stored):
    with keeping.open(route, autocommit=True).connection(settings={"role": "nobody's"}) as conn:
        for _ in range(2):
            with pytest.raises(psycopg.errors.InvalidParameterValue, match="role"):
                conn.execute("INSERT INTO t VALUES (1)")
    assert stored() == []


@pytest.mark.cypher
def test_a_hot_update_with_settings_is_retried_with_them(dsn):
    def increment(_):
        with pool.connection(timeout=60, settings={"app.tenant": "north"}) as conn:
            conn.execute_query("MATCH (c:counter) SET c.n = c.n + 1")
            return value(conn, "SHOW app.tenant")

    with ConnectionPool(dsn, graph="moviekb") as pool, ThreadPoolExecutor(16) as threads:
        pool.execute_query("CREATE (:counter {n: 0})")
        assert set(threads.map(increment, range(100))) == {"north"}
        assert pool.execute_query("MATCH (c:counter) RETURN c.n").records == [(100,)]


def test_a_value_stays_text(dsn):
    @given(st.text(st.characters(exclude_characters="\0", codec="utf-8")))
    def check(text):
        found = pool.execute_query("SHOW app.tenant", settings={"app.tenant": text + "\\'; --"})
        assert found.records == [(text + "\\'; --",)]

    with ConnectionPool(dsn, kwargs={"options": "-c standard_conforming_strings=off"}) as pool:
        check()
        path = {"search_path": '"$user", Public, "A ""b"", c"'}
        found = pool.execute_query("SHOW search_path", settings=path)
        assert found.records == [('"$user", public, "A ""b"", c"',)]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"role": None}, "login role"),
        ({"Role": "NONE"}, "login role"),
        ({"role": "x" * 64}, "63 bytes"),
        ({"graph_path": "a"}, "graph="),
        ({"Statement_Timeout": 1}, "deadline="),
        ({"session_authorization": "a"}, '"role"'),
        ({"default_transaction_read_only": True}, "read_only"),
        ({"a; DROP TABLE t": 1}, "no name of a setting"),
        ({"app.tenant": None}, "must be a str"),
        ({"app.tenant": "secret\0"}, "NUL"),
        ([("app.tenant", "a")], "must be a dict"),
    ],
)
def test_bad_settings_are_refused_where_they_are_given(settings, cause):
    for give in (ConnectionPool().connection, ConnectionPool().scope):
        with pytest.raises((TypeError, ValueError), match=cause) as caught:
            give(settings=settings)
        assert "secret" not in str(caught.value)


SIGN_INS = {
    "session": "PERFORM set_config('app.tenant', $1, false); SET ROLE <role>;",
    "local": "PERFORM set_config('app.tenant', $1, true); SET LOCAL ROLE <role>;",
    "dynamic": """EXECUTE format('SET LOCAL app.tenant = %L', $1);
        EXECUTE format('SET LOCAL ROLE %I', '<role>');""",
    "nested": "PERFORM public.inner_sign_in($1);",
    "computed": "PERFORM set_config('app.' || 'tenant', $1, true); SET LOCAL ROLE <role>;",
}


def define_sign_in(dsn, role, kind):
    for name, body in (("inner_sign_in", SIGN_INS["local"]), ("sign_in", SIGN_INS[kind])):
        source = f"BEGIN {body.replace('<role>', role)} END"
        ask(dsn, f"CREATE FUNCTION {name}(text) RETURNS void LANGUAGE plpgsql AS $${source}$$")


@pytest.mark.parametrize("kind", ["session", "local", "dynamic", "nested"])
def test_what_a_function_set_follows_a_detached_handle(keeping, route, dsn, role, kind):
    define_sign_in(dsn, role, kind)
    pool = keeping.open(route)
    for holder, commits in ((None, False), (Scope(), False), (Scope(), True)):
        with pool.connection(holder=holder) as conn:
            conn.execute("SELECT sign_in('north')")
            if commits:
                conn.commit()
            conn.detach()
            assert pool.execute_query(ROWS).records == [(EVERYONE,)]
            assert [value(conn, ROWS), *conn.stream(ROWS)] == [["north"], (["north"],)]


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize(("kind", "seen"), [("session", ["north"]), ("local", EVERYONE)])
def test_a_functions_settings_last_as_long_as_on_a_connection_of_ones_own(
    keeping, route, dsn, role, autocommit, kind, seen
):
    define_sign_in(dsn, role, kind)
    pool = keeping.open(route, autocommit=autocommit)
    for detached in (False, True):
        with pool.connection() as conn:
            if detached:
                conn.detach()
            conn.execute("SELECT sign_in('north')")
            conn.commit()
            assert value(conn, ROWS) == seen
            conn.detach()
            assert value(conn, ROWS) == seen


def test_a_handle_is_refused_where_a_functions_settings_cannot_be_read(keeping, route, dsn, role):
    define_sign_in(dsn, role, "computed")
    pool = keeping.open(route)
    for fails in (False, True):
        with pool.connection(holder=Scope()) as conn:
            conn.execute("SELECT inner_sign_in('north')" if fails else "SELECT sign_in('north')")
            if fails:
                pytest.raises(psycopg.DataError, conn.execute, "SELECT 1 / 0")
            conn.detach(commit=not fails)
            with pytest.raises(psycopg.ProgrammingError, match="could not be kept"):
                conn.execute(ROWS)


def test_a_function_that_sets_nothing_refuses_nothing(keeping, route, dsn, stored):
    body = """BEGIN UPDATE t SET n = 1; EXECUTE format('UPDATE %I SET %I = 2', 't', 'n'); END"""
    ask(dsn, f"CREATE FUNCTION touch() RETURNS void LANGUAGE plpgsql AS $${body}$$")
    with keeping.open(route).connection(holder=Scope()) as conn:
        conn.execute("SELECT touch()")
        pytest.raises(psycopg.DataError, conn.execute, "SELECT 1 / 0")
        conn.detach(commit=False)
        assert value(conn, "SELECT 1") == 1


@pytest.mark.cypher
@pytest.mark.parametrize("is_local", [False, True])
def test_a_graph_set_in_a_function_follows_a_detached_handle(keeping, route, tenants, is_local):
    with keeping.open(route, graph="a").connection(holder=Scope()) as conn:
        conn.execute("SELECT sneak(%s)", [is_local])
        conn.detach()
        assert value(conn, "MATCH (n:v) RETURN n.of") == "b"


def test_a_statement_that_needs_no_transaction_is_refused_rather_than_run_without(
    keeping, server, dsn, role
):
    with PgBouncer(server) as bouncer:
        pool = keeping.open(bouncer.dsn_for(dsn))
        with pytest.raises(errors.PoolerLimit, match="settings"):
            pool.execute_query("VACUUM note", settings={"role": role})


@pytest.mark.parametrize("seeding", ["SELECT setseed(0.5)", "SET seed = 0.5"])
def test_a_borrowers_seed_does_not_reach_the_next(keeping, route, seeding):
    pool, drawn = keeping.open(route), set()
    for _ in range(3):
        with pool.connection() as conn:
            conn.execute(seeding)
        drawn.update(pool.execute_query("SELECT random()").records)
    assert len(drawn) == 3


@pytest.mark.parametrize("path", ["École, public", "ÉCOLE", "Public,École", "a\xa0b", '"école"'])
def test_a_search_path_finds_the_schemas_that_the_server_would(keeping, dsn, path):
    ask(dsn, 'CREATE SCHEMA "École"; CREATE SCHEMA "école"; CREATE SCHEMA "a\xa0b"')
    schemas = "SELECT current_schemas(false)"
    with psycopg.connect(dsn) as bare:
        bare.execute("SELECT set_config('search_path', %s, false)", [path])
        expected = value(bare, schemas)
    found = keeping.open(dsn).execute_query(schemas, settings={"search_path": path}).scalar()
    assert found == expected != []


WHO = "SELECT concat_ws(' ', current_user, current_setting('search_path'))"
HIDDEN_WAYS = {
    "function": lambda conn: conn.execute("SELECT take()"),
    "trigger": lambda conn: conn.execute("INSERT INTO door VALUES (1)"),
    "executemany": lambda conn: conn.cursor().executemany("INSERT INTO door VALUES (%s)", [[1]]),
    "script": lambda conn: conn.execute("SELECT; INSERT INTO door VALUES (1)"),
    "DO": lambda conn: conn.execute("DO $$ BEGIN PERFORM take(); END $$"),
}


def define_take(dsn, scope):
    """In a spelling that no reading of the source would find."""
    ask(
        dsn,
        f"""CREATE FUNCTION take() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
            EXECUTE reverse('TES') || ' {scope} ROLE pg_monitor';
            EXECUTE reverse('TES') || ' {scope} search_path = north, public'; END $$;
        CREATE FUNCTION on_entry() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM take(); RETURN NEW; END $$;
        CREATE TABLE door (n int); CREATE VIEW taking AS SELECT take()::text;
        CREATE TRIGGER entry AFTER INSERT ON door FOR EACH ROW EXECUTE FUNCTION on_entry()""",
    )
    return ask(dsn, WHO), "pg_monitor north, public"


@pytest.mark.parametrize("scope", ["LOCAL", "SESSION"])
def test_a_role_taken_in_any_spelling_is_asked_of_the_server(keeping, route, dsn, scope):
    nobody, taken = define_take(dsn, scope)
    pool = keeping.open(route)
    for name, take in HIDDEN_WAYS.items():
        with pool.connection() as conn:
            take(conn)
            assert conn.changed_settings, name
            conn.detach()
            assert [value(conn, WHO), value(conn, WHO)] == [taken, taken], name
        for autocommit, detached in ((False, False), (True, False), (True, True), (False, True)):
            with pool.connection() as conn:
                conn.set_autocommit(autocommit)
                if detached:
                    conn.detach()
                with conn.transaction() if detached and not autocommit else ExitStack():
                    take(conn)
                conn.commit()
                lasts = taken if scope == "SESSION" else nobody
                assert value(conn, WHO) == lasts, (name, autocommit, detached)


@pytest.mark.parametrize("scope", ["LOCAL", "SESSION"])
def test_a_role_that_setup_takes_in_any_spelling_holds_for_the_borrower(keeping, route, dsn, scope):
    _, taken = define_take(dsn, scope)
    for name, take in HIDDEN_WAYS.items():
        with keeping.open(route, setup=take).connection() as conn:
            assert value(conn, WHO) == taken, name
            conn.rollback()
            assert value(conn, WHO) == taken, name


def test_a_role_that_setup_sets_outlasts_a_failed_transaction(keeping, route):
    pool = keeping.open(route, setup=lambda conn: conn.execute("SET ROLE pg_monitor"))
    with pool.connection() as conn:
        conn.execute("SELECT 1")
        pytest.raises(psycopg.DataError, conn.execute, "SELECT 1 / 0")
        conn.detach(commit=False)
        assert value(conn, "SELECT current_user") == "pg_monitor"


def test_a_tenant_that_a_function_gives_setup_holds_for_the_borrower(keeping, route, dsn, role):
    define_sign_in(dsn, role, "dynamic")
    pool = keeping.open(route, setup=lambda conn: conn.execute("SELECT sign_in('north')"))
    assert pool.execute_query(ROWS).records == [(["north"],)]


def test_a_role_that_a_view_takes_is_kept_or_refused(keeping, route, dsn):
    _, taken = define_take(dsn, "SESSION")
    with keeping.open(route, autocommit=True).connection() as conn:
        conn.execute("SELECT * FROM taking")
        if route != dsn:
            pytest.raises(psycopg.ProgrammingError, conn.execute, WHO)
        else:
            conn.detach()
            assert value(conn, WHO) == taken


def test_what_the_pool_set_is_not_mistaken_for_the_borrowers(keeping, route, role):
    settings = {"role": role, "app.tenant": "north", "search_path": "a,public"}
    pool = keeping.open(route)
    for end in ("rollback", "commit", "error", "elevate"):
        with pool.connection(settings=settings) as conn:
            conn.cursor().executemany("SELECT %s", [[1]])
            if end == "error":
                pytest.raises(psycopg.DataError, conn.execute, "SELECT 1 / 0")
            elif end == "elevate":
                conn.execute("SET LOCAL ROLE NONE")
                conn.commit()
                conn.execute("SELECT 1")
            else:
                getattr(conn, end)()
            conn.detach(commit=False)
            assert value(conn, ROWS) == ["north"], end
