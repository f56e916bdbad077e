import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool import Deadline, errors
from agensgraph_pool.testing import PgBouncer
from agensgraph_pool.testing._programs import find_pgbouncer
from tests.driving import ask, eventually, value

INSERT = "INSERT INTO t VALUES (%s)"
LEFT_BEHIND = """SELECT concat_ws(' ', current_setting('statement_timeout'), current_user,
    current_setting('work_mem'), nullif(current_setting('graph_path', true), ''),
    (SELECT count(*) FROM pg_prepared_statements WHERE name !~ '^PGBOUNCER_'),
    to_regclass('pg_temp.scratch'),
    (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()))"""


@pytest.fixture
def through(server, dsn):
    """Gives the DSN of a new PgBouncer in front of the test's database."""
    started = []

    def start(mode, **settings):
        started.append(PgBouncer(server, mode, settings).__enter__())
        return started[-1].dsn_for(dsn)

    yield start
    for bouncer in started:
        bouncer.close()


@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
@pytest.mark.parametrize("servers", [1, 5])
def test_session_mode_is_never_assumed_and_a_false_claim_is_refused(
    through, keeping, mode, servers
):
    bounced = through(mode, default_pool_size=servers, query_wait_timeout=2)
    with keeping.open(bounced).connection() as conn:
        assert conn.shares_server
    keeping.made.pop().close()
    if mode == "session":
        with keeping.open(bounced, pooler="session").connection() as conn:
            assert not conn.shares_server
    else:
        with pytest.raises(errors.ConfigurationError, match='pooler="session"'):
            keeping.open(bounced, pooler="session")


@pytest.mark.cypher
@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
def test_two_pools_each_read_their_own_graph(through, pools, dsn, mode, tenants):
    def read(number):
        pool = both[number % 2]
        direct = pool.execute_query("MATCH (n:v) RETURN n.of").records[0][0]
        return direct + pool.execute_query("SELECT whose()").records[0][0]

    bounced = through(mode, default_pool_size=10 if mode == "session" else 1)
    both = [pools.open(bounced, 2, graph=name) for name in "ab"]
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(100))) == ["aa", "bb"] * 50


@pytest.mark.parametrize("autocommit", [False, True])
def test_nothing_of_ours_stays_on_a_shared_server_connection(
    through, pools, graph, stored, autocommit
):
    bounced = through("transaction", default_pool_size=1)
    clean = ask(bounced, LEFT_BEHIND)
    configure = "SET work_mem = '9MB'; SET app.x = 'kept'; SET TimeZone = 'Asia/Tokyo'"
    pool = pools.open(
        bounced,
        graph=graph,
        kwargs={"autocommit": autocommit, "application_name": "ours"},
        configure=lambda conn: conn.execute(configure),
        setup=lambda conn: conn.execute("SET app.y = 'each'"),
    )
    names = ["work_mem", "app.x", "app.y", "TimeZone", "application_name"]
    for number in range(7):
        with pool.connection(timeout=20) as conn:
            found = [value(conn, "SELECT current_setting(%s)", (name,)) for name in names]
            assert found == ["9MB", "kept", "each", "Asia/Tokyo", "ours"]
            conn.cursor().executemany(INSERT, [(number,)])
            assert len(list(conn.stream("SELECT n FROM t", size=2))) == number + 1
            conn.commit()
            assert ask(bounced, LEFT_BEHIND) == clean
        with pytest.raises(psycopg.DataError), pool.connection() as conn, conn.transaction():
            conn.execute("CREATE TEMP TABLE scratch AS SELECT pg_advisory_lock(1)::text")
            conn.execute("SELECT 1 / 0")
        assert ask(bounced, LEFT_BEHIND) == clean
    assert stored() == list(range(7))
    assert pool.get_stats()["returns_bad"] == 0


@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
def test_the_deadline_holds_and_the_borrow_goes_on_after_an_error(through, keeping, stored, mode):
    pool = keeping.open(through(mode), autocommit=True)
    with pytest.raises(errors.DeadlineExceeded):
        pool.execute_query("SELECT pg_sleep(30)", deadline=Deadline(0.4))
    with pool.connection(timeout=20) as conn:
        with pytest.raises(psycopg.errors.UniqueViolation):
            conn.execute("INSERT INTO t VALUES (1), (1)")
        conn.execute(INSERT, (2,))
        if mode != "statement":
            conn.execute("VACUUM t")
    assert stored() == [2]


def test_session_mode_keeps_session_state_and_the_clients_own_settings(through, keeping):
    kwargs = {"autocommit": True, "application_name": "us"}
    pool = keeping.open(through("session"), pooler="session", kwargs=kwargs)
    for _ in range(2):
        with pool.connection() as conn:
            conn.execute("SET app.x = 1")
            assert [value(conn, f"SHOW {n}") for n in ("app.x", "application_name")] == ["1", "us"]


@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
def test_settings_that_pgbouncer_tracks_outlive_the_reset(through, keeping, server, dsn, mode):
    wanted = {"default_transaction_read_only": "on", "IntervalStyle": "iso_8601"}
    with psycopg.connect(dsn) as conn:
        if conn.info.parameter_status("search_path"):  # PostgreSQL reports it from version 18.
            wanted["search_path"] = "north"
    version = subprocess.check_output([find_pgbouncer(), "--version"], text=True).split()[1]
    if tuple(map(int, version.split(".")[:2])) < (1, 20):
        pytest.skip(f"PgBouncer {version} has no track_extra_parameters")
    bounced = through(mode, track_extra_parameters=",".join(wanted), default_pool_size=2)
    options = " ".join(f"-c {name}={shown}" for name, shown in wanted.items())
    declared = {"pooler": "session"} if mode == "session" else {}
    pool = keeping.open(make_conninfo(bounced, options=options), autocommit=True, **declared)
    for _ in range(3):
        with pool.connection() as conn:
            assert {name: value(conn, f"SHOW {name}") for name in wanted} == wanted
        assert ask(bounced, "SHOW default_transaction_read_only") == "off"


def test_what_a_mode_cannot_support_is_refused_with_the_reason(through, keeping, stored):
    bounced = through("transaction")
    with pytest.raises(errors.PoolerLimit, match="configure= left a LISTEN"):
        keeping.open(bounced, configure=lambda conn: conn.execute("LISTEN news"))
    with keeping.open(bounced, autocommit=True).connection() as conn:
        for statement in ("SET app.x = 1", "SELECT pg_advisory_lock(1)", "SELECT 1; LISTEN news"):
            with pytest.raises(errors.PoolerLimit, match="session state"):
                conn.execute(statement)
        conn.execute("BEGIN")
        conn.execute("SET app.x = 1")
        conn.execute("COMMIT")
        with pytest.raises(errors.PoolerLimit, match="has not kept"):
            conn.execute("SHOW app.x")
    with pytest.raises(errors.PoolerLimit, match="statement mode"):
        with keeping.open(through("statement")).connection() as conn:
            conn.execute(INSERT, (1,))
    assert stored() == []


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_a_transaction_can_choose_its_isolation_whatever_precedes_it(through, keeping, graph, mode):
    pool = keeping.open(through(mode), configure=lambda conn: conn.execute("SET work_mem = 999"))
    for start in ("SET TRANSACTION", "BEGIN"):
        pytest.raises(psycopg.DataError, pool.execute_query, "SELECT 1 / 0")
        with pool.connection(timeout=20, graph=graph) as conn:
            conn.set_autocommit(start == "BEGIN")
            conn.execute(f"{start} ISOLATION LEVEL SERIALIZABLE")
            found = [value(conn, f"SHOW {name}") for name in ("transaction_isolation", "work_mem")]
            assert found == ["serializable", "999kB"]


@pytest.mark.parametrize("mode", [None, "transaction", "statement"])
def test_what_needs_a_transaction_is_refused_in_autocommit(through, keeping, dsn, stored, mode):
    with keeping.open(through(mode) if mode else dsn, autocommit=True).connection() as conn:
        for statement in ("LOCK t", "DECLARE c CURSOR FOR SELECT 1", "SAVEPOINT a"):
            pytest.raises(psycopg.errors.NoActiveSqlTransaction, conn.execute, statement)
            if mode != "statement":
                with conn.transaction():
                    conn.execute(statement)
        if not mode:
            conn.execute("DECLARE held CURSOR WITH HOLD FOR SELECT 1")
            assert value(conn, "FETCH held") == 1


def commit_in_a_pipeline(conn):
    with conn.pipeline():
        conn.execute("COMMIT")


@pytest.mark.parametrize(
    "end",
    [
        lambda conn: conn.execute("SELECT 1; COMMIT; SELECT 2"),
        lambda conn: conn.execute("SELECT 1; /* ; */ abort"),
        lambda conn: conn.tpc_begin("name"),
        commit_in_a_pipeline,
    ],
)
def test_no_transaction_ends_behind_the_pools_back(through, keeping, end):
    bounced = through("transaction", default_pool_size=1)
    clean = ask(bounced, LEFT_BEHIND)
    with pytest.raises(errors.PoolerLimit), keeping.open(bounced).connection() as conn:
        conn.execute("SET ROLE pg_monitor; SELECT '; COMMIT'")
        end(conn)
    assert ask(bounced, LEFT_BEHIND) == clean


@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
def test_rows_in_another_encoding_are_refused_not_misread(through, keeping, dsn, mode):
    body = "SET client_encoding = LATIN1; SELECT to_jsonb($1)"
    ask(dsn, f"CREATE FUNCTION latin(text) RETURNS jsonb AS '{body}' LANGUAGE sql")
    pool = keeping.open(through(mode))
    with pytest.raises(psycopg.NotSupportedError, match="client_encoding"):
        pool.execute_query("SELECT latin(%s)", ("Ã©",))
    assert pool.execute_query("SELECT %s::text", ("Ã©",)).records == [("Ã©",)]


@pytest.mark.parametrize("mode", ["session", "transaction", "statement"])
def test_borrowers_wait_out_an_outage_behind_pgbouncer(keeping, own_server, mode):
    with PgBouncer(own_server, mode, {"server_login_retry": 1}) as bouncer:
        pool = keeping.open(bouncer.dsn_for(own_server.dsn), 2)
        pool.execute_query("CREATE TABLE t (n int)")
        own_server.stop()
        with ThreadPoolExecutor() as threads:
            writers = []
            for number in range(4):
                time.sleep(0.3)
                writers.append(threads.submit(pool.execute_query, INSERT, (number,), Deadline(30)))
            own_server.start()
        assert [writer.exception() for writer in writers] == [None] * 4
        assert ask(own_server.dsn, "SELECT count(*) FROM t") == 4


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_restarts_of_pgbouncer_and_of_the_server_are_survived(keeping, own_server, mode):
    def served():
        return pool.execute_query("SELECT 1", deadline=Deadline(20)).records == [(1,)]

    with PgBouncer(own_server, mode, {"server_login_retry": 0}) as bouncer:
        pool = keeping.open(bouncer.dsn_for(own_server.dsn), 3)
        assert served()
        bouncer.restart()
        assert served()
        assert pool.generation == 0
        own_server.restart()
        eventually(lambda: served() and pool.generation)
        assert served()
        assert pool.generation == 1


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize(
    "settings",
    [{"timezone": "Asia/Tokyo"}, {"datestyle": "SQL, DMY"}, {"datestyle": "German"}],
    ids=str,
)
def test_dates_are_read_under_the_borrows_own_settings(through, keeping, dsn, mode, settings):
    def read(pool, settings):
        with pool.connection(settings=settings) as conn:
            cursor = conn.cursor()
            rows = [cursor.execute(query, binary=it).fetchone() for it in (False, True)]
        return repr([*rows, pool.execute_query(query, settings=settings).records])

    query = "SELECT d, ARRAY[d], daterange(d, d + 1), d::timestamp FROM make_date(2024, 2, 3) AS d"
    if "timezone" in settings:
        query = "SELECT t, ARRAY[t] FROM to_timestamp(0) AS t"
    direct, pooled = (keeping.open(it, autocommit=True) for it in (dsn, through(mode)))
    for each in (settings, {}):
        assert read(pooled, each) == read(direct, each)
