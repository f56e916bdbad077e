import asyncio
import gc
import importlib
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Annotated

import pytest
import sqlalchemy
from fastapi import Depends, FastAPI
from fastapi.testclient import TestClient
from psycopg import sql
from psycopg.rows import dict_row
from sqlalchemy import event, exc, func, insert, literal, select, text
from sqlalchemy.dialects.postgresql import ARRAY, HSTORE, INET, JSONB
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    mapped_column,
    scoped_session,
    sessionmaker,
)

import agensgraph_sqlalchemy
from agensgraph_fastapi import pool_lifespan
from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, errors
from agensgraph_pool.testing import PgBouncer, Proxy, rolled_back
from agensgraph_sqlalchemy import create_async_engine, create_engine, execute_query
from tests.driving import ask, backends, eventually

PID = select(func.pg_backend_pid())
TICKETS = "SELECT count(*) FROM ticket"
NAMES = "MATCH (t:tenant) RETURN t.name"


class Base(DeclarativeBase):
    pass


class Ticket(Base):
    __tablename__ = "ticket"
    seat: Mapped[int] = mapped_column(primary_key=True)
    extras: Mapped[dict | None] = mapped_column(JSONB)


@pytest.fixture
def dsn(dsn):
    ask(dsn, "CREATE TABLE ticket (seat serial PRIMARY KEY, extras jsonb)")
    return dsn


@pytest.fixture
def tenants(dsn):
    ask(dsn, "CREATE GRAPH north; CREATE GRAPH south")
    for name in ("moviekb", "north", "south"):
        ask(dsn, f"SET graph_path = {name}; CREATE (:tenant {{name: '{name}'}})")


def tenant(on):
    return execute_query(on, NAMES).records[0][0]


def session_with(bind, **options):
    if not sqlalchemy.__version__.startswith("2.0."):
        return Session(bind, execution_options=options)
    session = Session(bind)
    event.listen(session, "after_begin", lambda *given: given[2].execution_options(**options))
    return session


def caused_by(kind, wrapper=exc.OperationalError):
    return pytest.raises(wrapper, check=lambda error: isinstance(error.orig, kind))


def until_reclaimed(stack, pool):
    if stack.awaits:
        stack.finish(asyncio.sleep(0))  # The bridge keeps what it awaited last: a cursor.
    gc.collect()
    with stack.engine(pool, deadline=20).connect() as conn:
        return conn.scalar(text(TICKETS))


# Making an engine.


@pytest.mark.parametrize("argument", ["pool_size", "max_overflow", "poolclass", "connect_args"])
def test_a_given_pool_takes_no_argument_of_sqlalchemy_s(argument):
    with pytest.raises(TypeError, match=f"own options replace {argument}="):
        create_engine(ConnectionPool(), **{argument: 1})


def test_bad_arguments_are_refused_where_they_are_given():
    with pytest.raises(TypeError, match="create_async_engine"):
        create_engine(AsyncConnectionPool())
    with pytest.raises(TypeError, match="got str") as refusal:
        create_async_engine("postgresql://me:hunter2@localhost")
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(ValueError, match="more than 0 seconds"):
        create_engine(ConnectionPool(), deadline=0)
    with pytest.raises(TypeError, match="a connection or a session"):
        execute_query(create_engine(ConnectionPool()), "RETURN 1")


def test_without_sqlalchemy_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sqlalchemy", None)
    with pytest.raises(ImportError, match=r"agensgraph-pool\[sqlalchemy\]"):
        importlib.reload(agensgraph_sqlalchemy)


def test_a_private_name_that_is_gone_stops_the_import(monkeypatch):
    monkeypatch.delattr(sqlalchemy.orm.SessionTransaction, "_restore_snapshot")
    with pytest.raises(ImportError, match="has no _restore_snapshot, which agensgraph-pool"):
        importlib.reload(agensgraph_sqlalchemy.sqlalchemy_internals)


# The ORM and its types.


def test_the_orm_stores_loads_reflects_and_streams(stack, dsn):
    engine = stack.engine(stack.pool(dsn))
    with Session(engine) as session, session.begin():
        session.add_all(Ticket(seat=seat, extras={"row": "123"}) for seat in range(50))
        with suppress(exc.IntegrityError), session.begin_nested():
            session.execute(insert(Ticket).values(seat=1))
    with Session(engine) as session:
        streamed = session.scalars(select(Ticket).execution_options(yield_per=7))
        assert [ticket.extras for ticket in streamed] == [{"row": "123"}] * 50
    assert sqlalchemy.inspect(engine).has_table("ticket")


def test_the_options_of_types_hold_whatever_the_pool_prefers(stack, dsn):
    engine = stack.engine(
        stack.pool(dsn, kwargs={"row_factory": dict_row}),
        json_serializer=partial(json.dumps, default=float),
        json_deserializer=partial(json.loads, parse_float=Decimal),
        native_inet_types=False,
    )
    values = select(literal([Decimal("0.1")], JSONB), sqlalchemy.cast("127.0.0.1", INET))
    with engine.connect() as conn:
        assert conn.execute(values).one() == ([Decimal("0.1")], "127.0.0.1")


def test_hstore_makes_the_round_trip(stack, dsn):
    if not ask(dsn, "SELECT count(*) FROM pg_available_extensions WHERE name = 'hstore'"):
        pytest.skip("the server has no hstore")
    ask(dsn, "CREATE EXTENSION hstore")
    pairs = {'a"\\': "=>", "b": None}
    with stack.engine(stack.pool(dsn)).connect() as conn:
        assert conn.scalar(select(sqlalchemy.cast(pairs, HSTORE))) == pairs
        for value in ([pairs, {}, None, {"é,{": "NULL"}], [[pairs], [{}]], [], None):
            kind = ARRAY(HSTORE, dimensions=2 if value == [[pairs], [{}]] else 1)
            assert conn.scalar(select(sqlalchemy.cast(value, kind))) == value
        assert conn.scalar(select(sqlalchemy.cast([1], sqlalchemy.ARRAY(sqlalchemy.Integer)))) == [
            1
        ]


# Cypher.


@pytest.mark.cypher
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_cypher_and_the_orm_share_a_transaction(stack, dsn, end):
    pool = stack.pool(dsn, graph="moviekb", kwargs={"autocommit": True})
    with Session(stack.engine(pool)) as session:
        execute_query(session, "CREATE (:movie {title: %s})", ["123"])
        session.add(Ticket(seat=1))
        assert execute_query(session, TICKETS).records == [(1,)]
        getattr(session, end)()
        films = execute_query(session, "MATCH (m) RETURN m").records
    assert [film.properties for (film,) in films] == [{"title": "123"}] * (end == "commit")
    assert ask(dsn, TICKETS) == len(films)


def test_execute_query_begins_the_transaction_and_fires_events(stack, dsn):
    engine, seen = stack.engine(stack.pool(dsn)), []
    event.listen(engine, "before_cursor_execute", lambda *given: seen.append(given[2]))
    with engine.connect().execution_options(stream_results=True) as conn:
        execute_query(conn, "INSERT INTO ticket VALUES (%s)", [1])
        conn.commit()
    assert (ask(dsn, TICKETS), seen) == (1, ["INSERT INTO ticket VALUES (%s)"])


def test_a_scoped_session_is_a_session(stack, dsn):
    session = scoped_session(sessionmaker(stack.engine(stack.pool(dsn))))
    assert execute_query(session, "SELECT 1").records == [(1,)]
    session.remove()


@pytest.mark.cypher
def test_concurrent_cypher_updates_are_counted_or_refused(dsn):
    def add_one(_):
        with suppress(exc.OperationalError), Session(engine) as session:
            execute_query(session, "MATCH (c:counter) SET c.n = c.n + 1")
            session.commit()
            return 1
        return 0

    with ConnectionPool(dsn, graph="moviekb") as pool, ThreadPoolExecutor(4) as threads:
        engine = create_engine(pool)
        pool.execute_query("CREATE (:counter {n: 0})")
        counted = sum(threads.map(add_one, range(40)))
        assert pool.execute_query("MATCH (c:counter) RETURN c.n").records == [(counted,)] != [(0,)]


# Checking out and returning.


def test_an_engine_and_direct_borrowers_share_one_limit(stack, dsn):
    pool = stack.pool(dsn, timeout=0.1)
    engine = stack.engine(pool)
    with engine.connect(), pytest.raises(errors.PoolTimeout, match=r"test_engine\.py:\d+ in test_"):
        stack.finish(pool.getconn())
    held = stack.finish(pool.getconn())
    with caused_by(errors.PoolTimeout):
        engine.connect()
    stack.finish(pool.putconn(held))
    assert backends(dsn) == 1


def test_a_checkout_costs_no_round_trip(stack, dsn, graph):
    with Proxy(dsn) as proxy:
        pool = stack.pool(proxy.dsn, check_connections=False)
        engine = stack.engine(pool, deadline=30, graph=graph, isolation_level="AUTOCOMMIT")
        engine.connect().close()
        proxy.delay, before = 0.01, proxy.round_trips
        for _ in range(10):
            with engine.connect() as conn:
                conn.scalar(PID)
        assert proxy.round_trips - before <= 12


@pytest.mark.parametrize("end", ["close", "commit"])
def test_a_session_that_reads_is_one_round_trip(stack, dsn, end):
    def read(times):
        for _ in range(times):
            with Session(engine) as session:
                assert session.get(Ticket, 1) is None
                getattr(session, end)()

    with Proxy(dsn) as proxy:
        engine = stack.engine(stack.pool(proxy.dsn))
        read(8)
        proxy.delay, before = 0.01, proxy.round_trips
        read(10)
        assert proxy.round_trips - before <= 12


def test_nothing_passes_to_the_next_connection(stack, dsn):
    engine = stack.engine(stack.pool(dsn))
    with engine.connect().execution_options(isolation_level="SERIALIZABLE") as conn:
        pid, handle = conn.scalar(PID), conn.connection.driver_connection
        conn.execute(text("SET work_mem = '77MB'; CREATE TEMP TABLE left_over ()"))
        conn.commit()
        stack.finish(handle.execute("SELECT pg_advisory_lock(1)"))
    with engine.connect() as conn:
        assert (conn.scalar(PID), conn.get_isolation_level()) == (pid, "READ COMMITTED")
        assert conn.scalar(text("SHOW work_mem")) != "77MB"
        assert conn.scalar(text("SELECT to_regclass('left_over')")) is None
        assert ask(dsn, "SELECT pg_try_advisory_lock(1)")
        with pytest.raises(errors.ReleasedConnection):
            handle.cursor()


def test_what_setup_did_holds_from_the_first_connection_on(dsn):
    def setup(conn):
        conn.execute("SET work_mem = '77MB'")

    with ConnectionPool(dsn, setup=setup) as pool:
        engine = create_engine(pool, isolation_level="SERIALIZABLE")
        for _ in range(2):
            with engine.connect() as conn:
                assert conn.scalar(text("SHOW work_mem")) == "77MB"
                assert conn.get_isolation_level() == "SERIALIZABLE"


def test_a_restart_between_connections_fails_none(stack, own_server):
    pool = stack.pool(own_server.dsn, min_size=3, max_size=3)
    engine = stack.engine(pool, deadline=30)
    engine.connect().close()
    own_server.restart()
    for _ in range(5):
        with engine.connect() as conn:
            assert conn.scalar(select(1)) == 1
    assert pool.generation == 1


@pytest.mark.filterwarnings("ignore:The garbage collector")
def test_a_connection_that_is_dropped_loses_no_slot(stack, dsn):
    pool = stack.pool(dsn)
    stack.engine(pool).connect().execute(insert(Ticket).values(seat=1))
    assert until_reclaimed(stack, pool) == 0


@pytest.mark.parametrize("close_returns", [False, True])
def test_invalidating_and_disposing_lose_no_slot(stack, dsn, close_returns, caplog):
    pool = stack.pool(dsn, close_returns=close_returns)
    engine = stack.engine(pool, deadline=20)
    for _ in range(2):
        with engine.connect() as conn:
            conn.invalidate()
        engine.dispose()
    assert until_reclaimed(stack, pool) == 0
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_needs_no_dispose(dsn):
    with ConnectionPool(dsn, min_size=1, max_size=1) as pool:
        engine = create_engine(pool, deadline=30)
        with engine.connect() as conn:
            parents = conn.scalar(PID)
        if not (child := os.fork()):
            try:
                with engine.connect() as conn:
                    os._exit(conn.scalar(PID) == parents)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        with engine.connect() as conn:
            assert conn.scalar(PID) == parents


# Transactions.


def test_a_swallowed_error_fails_the_commit(stack, dsn):
    engine = stack.engine(stack.pool(dsn))
    with caused_by(errors.TransactionAborted, exc.InternalError), engine.begin() as conn:
        conn.execute(insert(Ticket).values(seat=1))
        with suppress(exc.DataError):
            conn.execute(text("SELECT 1 / 0"))
    assert ask(dsn, TICKETS) == 0


def test_a_commit_whose_answer_is_lost_says_so(stack, dsn):
    with Proxy(dsn) as proxy:
        engine = stack.engine(stack.pool(proxy.dsn))
        with caused_by(errors.CommitUnknown), engine.begin() as conn:
            conn.execute(insert(Ticket).values(seat=1))
            proxy.cut(replies_only=True)


def test_the_driver_s_transaction_block_stays_a_savepoint(stack, dsn):
    with stack.engine(stack.pool(dsn)).connect() as conn:
        block = conn.connection.driver_connection.transaction()
        stack.finish(block.__aenter__() if stack.awaits else block.__enter__())
        conn.execute(insert(Ticket).values(seat=1))
        stack.finish((block.__aexit__ if stack.awaits else block.__exit__)(None, None, None))
    assert ask(dsn, TICKETS) == 0


def test_a_session_whose_connection_was_committed_still_has_transactions(stack, dsn):
    with Session(stack.engine(stack.pool(dsn))) as session:
        assert session.get(Ticket, 1) is None
        (conn := session.connection()).commit()
        conn.execute(insert(Ticket).values(seat=1))
        conn.rollback()
    assert ask(dsn, TICKETS) == 0


# Graphs and settings.


@pytest.mark.cypher
def test_a_graph_is_chosen_by_engine_connection_or_session(stack, dsn, tenants):
    pool = stack.pool(dsn, graph="moviekb")
    engine = stack.engine(pool, graph="north")
    for _ in range(7):
        with engine.connect() as conn:
            assert tenant(conn) == "north"
            assert tenant(conn.execution_options(graph="south")) == "south"
            with pytest.raises(exc.ArgumentError, match="must name the next"):
                conn.execution_options(graph=None)
        with session_with(engine, graph="south") as session:
            session.scalar(PID)
            session.commit()
            assert tenant(session) == "south"
        with engine.execution_options(graph="south").execution_options(x=1).connect() as conn:
            assert tenant(conn) == "south"
        assert stack.finish(pool.execute_query(NAMES)).records == [("moviekb",)]


@pytest.mark.cypher
def test_an_engine_inherits_from_a_scope_what_it_is_not_given(stack, dsn, tenants):
    pool = stack.pool(dsn, graph="moviekb")
    engine = stack.engine(pool)
    with pool.scope(deadline=1, graph="north"):
        with engine.execution_options(graph="south", deadline=60).connect() as conn:
            assert (tenant(conn), conn.connection.driver_connection.deadline.total) == ("south", 60)
        with caused_by(errors.DeadlineExceeded), Session(engine) as session:
            assert tenant(session) == "north"
            session.execute(select(func.pg_sleep(30)))


@pytest.mark.cypher
def test_a_connection_that_borrows_again_keeps_its_graph(stack, dsn, tenants):
    engine = stack.engine(stack.pool(dsn, graph="moviekb"))
    with engine.connect().execution_options(graph="south") as conn:
        ask(dsn, "SELECT pg_terminate_backend(%s, 5000)", [conn.scalar(PID)])
        with pytest.raises(exc.OperationalError, check=lambda error: error.connection_invalidated):
            tenant(conn)
        conn.rollback()
        assert tenant(conn) == "south"


def test_a_missing_graph_never_falls_back_to_another(stack, dsn, graph):
    with stack.engine(stack.pool(dsn, graph=graph)).connect() as conn:
        conn.execution_options(graph="missing")
        for _ in range(2):
            with caused_by(errors.GraphNotFound):
                conn.scalar(PID)
            conn.rollback()


def test_settings_merge_by_name_and_survive_a_rollback(stack, dsn):
    pool = stack.pool(dsn)
    engine = stack.engine(pool, settings={"a.engine": "1", "a.last": "engine"})
    copy = engine.execution_options(settings={"a.copy": "2"})
    names = ["role", "a.engine", "a.copy", "a.last"]
    with pool.scope(settings={"role": "pg_monitor"}), copy.connect() as conn:
        conn.execution_options(settings={"a.last": "connection"})
        for _ in range(2):
            values = conn.execute(select(*map(func.current_setting, names))).one()
            assert values == ("pg_monitor", "1", "2", "connection")
            conn.rollback()


@pytest.mark.parametrize("option", [{"graph": "south"}, {"deadline": 1}, {"settings": {"a.b": 1}}])
def test_options_on_one_statement_are_refused(stack, dsn, option):
    engine = stack.engine(stack.pool(dsn))
    with engine.connect() as conn, pytest.raises(exc.SQLAlchemyError, match="not on a statement"):
        conn.execute(PID, execution_options=option)


def test_a_commit_that_another_tenant_s_scope_refuses_is_rolled_back(stack, dsn):
    pool = stack.pool(dsn)
    with pool.scope(settings={"app.tenant": "north"}), stack.engine(pool).connect() as conn:
        conn.execute(insert(Ticket).values(seat=1))
        with pool.scope(settings={"app.tenant": "south"}):
            with caused_by(errors.TenantError, exc.ProgrammingError):
                conn.commit()
            conn.rollback()
        assert conn.scalar(text(TICKETS)) == 0


# Deadlines and cancellation.


@pytest.mark.parametrize("where", ["engine", "copy", "session"])
def test_statements_share_one_deadline_and_the_connection_is_kept(stack, dsn, where):
    engine = stack.engine(stack.pool(dsn), deadline="1" if where == "engine" else 60)
    with engine.connect() as conn:
        pid = conn.scalar(PID)
    bind = engine.execution_options(deadline=Deadline(1)) if where == "copy" else engine
    options = {"deadline": 1} if where == "session" else {}
    with caused_by(errors.DeadlineExceeded), session_with(bind, **options) as session:
        for _ in range(5):
            session.execute(select(func.pg_sleep(0.6)))
    with engine.connect() as conn:
        assert conn.scalar(PID) == pid


def test_the_deadline_of_an_engine_covers_the_wait(stack, dsn):
    engine = stack.engine(stack.pool(dsn))
    with engine.connect(), caused_by(errors.BorrowTimeout):
        engine.execution_options(deadline=0.1).connect()


def test_a_deadline_set_late_counts_from_the_checkout(stack, dsn):
    with stack.engine(stack.pool(dsn)).connect() as conn:
        time.sleep(0.2)
        with caused_by(errors.DeadlineExceeded):
            conn.execution_options(deadline=0.1).scalar(PID)


def test_a_silent_network_ends_at_the_deadline(stack, dsn):
    with Proxy(dsn) as proxy:
        engine = stack.engine(stack.pool(proxy.dsn))
        with caused_by(errors.DeadlineExceeded), engine.begin() as conn:
            conn.execution_options(deadline=1)
            proxy.silence()
            conn.scalar(PID)
        proxy.resume()
        with engine.connect() as conn:
            assert conn.scalar(text(TICKETS)) == 0


def test_a_cancelled_task_stops_its_statement_and_is_named_while_it_holds(dsn):
    async def sleeper(engine):
        async with AsyncSession(engine) as session:
            await execute_query(session, "SELECT pg_sleep(60)")

    async def main():
        async with AsyncConnectionPool(dsn, min_size=1, max_size=1) as pool:
            engine = create_async_engine(pool, deadline=30)
            task = asyncio.create_task(sleeper(engine))
            await asyncio.to_thread(eventually, lambda: backends(dsn, "wait_event = 'PgSleep'"))
            with pytest.raises(errors.PoolTimeout, match="in sleeper"):
                await pool.getconn(timeout=0.05)
            task.cancel()
            async with engine.connect() as conn:
                assert (await execute_query(conn, TICKETS)).records == [(0,)]
            await asyncio.to_thread(eventually, lambda: not backends(dsn, "wait_event = 'PgSleep'"))

    asyncio.run(main())


# Behind PgBouncer.


@pytest.mark.cypher
def test_tenants_stay_apart_behind_pgbouncer(stack, server, dsn, tenants):
    with PgBouncer(server, settings={"default_pool_size": 1}) as bouncer:
        pool = stack.pool(bouncer.dsn_for(dsn), max_size=2)
        engine = stack.engine(pool, deadline=30)
        north, south = (engine.execution_options(graph=name) for name in ("north", "south"))
        with north.connect() as first, south.connect() as second:
            for _ in range(8):
                for conn, name in ((first, "north"), (second, "south")):
                    assert tenant(conn) == conn.exec_driver_sql(NAMES).scalar() == name
                    conn.commit()


def test_the_orm_and_its_deadline_work_behind_pgbouncer(stack, server, dsn):
    with PgBouncer(server) as bouncer:
        engine = stack.engine(stack.pool(bouncer.dsn_for(dsn)))
        with Session(engine) as session, session.begin():
            session.add_all([Ticket(), Ticket()])
        with caused_by(errors.DeadlineExceeded), engine.connect() as conn:
            conn.execution_options(deadline=1).execute(select(func.pg_sleep(60)))
    assert ask(dsn, TICKETS) == 2


def test_autocommit_works_in_pgbouncers_statement_mode(stack, server, dsn):
    with PgBouncer(server, mode="statement") as bouncer:
        engine = stack.engine(stack.pool(bouncer.dsn_for(dsn)), isolation_level="AUTOCOMMIT")
        with Session(engine) as session, session.begin():
            session.add(Ticket())
    assert ask(dsn, TICKETS) == 1


# Values stay private.


def test_parameters_stay_out_of_errors(stack, dsn):
    secret = "hunter" + "2"
    with stack.engine(stack.pool(dsn)).connect() as conn:
        with pytest.raises(exc.ProgrammingError) as by_sql:
            conn.execute(text("SELECT :secret FROM missing"), {"secret": secret})
        conn.rollback()
        with pytest.raises(exc.ProgrammingError) as by_cypher:
            execute_query(conn, "SELECT %s FROM missing", [secret])
    assert secret not in f"{by_sql.value} {by_cypher.value}"


def test_a_composed_literal_stays_out_of_the_slow_log(stack, dsn, caplog):
    query = sql.SQL("SELECT {}, pg_sleep(0.02)").format(sql.Literal("hunter2"))
    with stack.engine(stack.pool(dsn, slow_query=0.01)).connect() as conn:
        assert execute_query(conn, query).records[0][0] == "hunter2"
    assert "pg_sleep(" in caplog.text
    assert "hunter2" not in caplog.text


# An application's own tests.


def test_rolled_back_undoes_what_a_session_committed(stack, dsn):
    pool = stack.pool(dsn)
    with rolled_back(pool), Session(stack.engine(pool)) as session:
        session.add(Ticket())
        session.commit()
        assert session.scalar(text(TICKETS)) == 1
    assert ask(dsn, TICKETS) == 0


def test_a_session_in_a_test_s_outer_transaction_serves_requests(dsn):
    """SQLAlchemy's recipe, "Joining a session into an external transaction"."""

    def get_session():
        yield session

    with ConnectionPool(dsn) as pool, create_engine(pool).connect() as conn:
        app = FastAPI(lifespan=pool_lifespan(pool))

        @app.post("/")
        def sell(session: Annotated[Session, Depends(get_session)]):
            session.add(Ticket())
            session.commit()
            return session.scalar(text(TICKETS))

        conn.begin()
        with Session(conn, join_transaction_mode="create_savepoint") as session:
            session.add(Ticket())
            with TestClient(app) as client:
                assert [client.post("/").json() for _ in range(2)] == [2, 3]
    assert ask(dsn, TICKETS) == 0
