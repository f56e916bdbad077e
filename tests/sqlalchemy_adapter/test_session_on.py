import gc
import weakref
from contextlib import contextmanager, suppress

import psycopg
import pytest
from psycopg.rows import dict_row
from sqlalchemy import exc, func, select, text
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from agensgraph_pool import errors
from agensgraph_sqlalchemy import execute_query, session_on
from agensgraph_sqlalchemy._joined import joined_engine
from tests.driving import ask


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seat"
    number: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)


@pytest.fixture
def dsn(dsn):
    ask(dsn, "CREATE TABLE seat (number int PRIMARY KEY)")
    return dsn


def sold(dsn):
    return ask(dsn, "SELECT coalesce(array_agg(number ORDER BY number), '{}') FROM seat")


@contextmanager
def borrowed(stack, dsn, **options):
    """A borrow that commits at its end, and a session on it."""
    pool = stack.pool(dsn, **options)
    conn = stack.finish(pool.getconn())
    conn.managed = True
    try:
        session = session_on(conn)
        yield conn, getattr(session, "sync_session", session)
        stack.finish(conn.commit())
    finally:
        stack.finish(pool.putconn(conn))


def sell(stack, conn, number):
    stack.finish(conn.execute("INSERT INTO seat VALUES (%s)", [number]))


@contextmanager
def block(stack, conn):
    manager = conn.transaction()
    enter, leave = ("__aenter__", "__aexit__") if stack.awaits else ("__enter__", "__exit__")
    stack.finish(getattr(manager, enter)())
    try:
        yield
    except Exception as error:
        stack.finish(getattr(manager, leave)(type(error), error, None))
        raise
    stack.finish(getattr(manager, leave)(None, None, None))


def another_session(conn):
    return getattr(session := session_on(conn), "sync_session", session)


# It shares the borrow.


@pytest.mark.cypher
def test_cypher_runs_on_the_borrow_s_graph(stack, dsn):
    with borrowed(stack, dsn, graph="moviekb") as (conn, session):
        execute_query(session, "CREATE (:film {title: %s})", ["123"])
        found = stack.finish(conn.execute_query("MATCH (f:film) RETURN f.title"))
        assert found.records == [("123",)]


def test_a_transaction_can_still_choose_its_isolation(stack, dsn):
    joined_engine.cache_clear()
    with borrowed(stack, dsn) as (_, session):
        session.execute(text("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"))
        assert session.scalar(text("SHOW transaction_isolation")) == "serializable"


def test_it_works_on_a_connection_class_of_the_user_s(stack, dsn):
    own = type("Own", (psycopg.AsyncConnection if stack.awaits else psycopg.Connection,), {})
    with borrowed(stack, dsn, connection_class=own) as (conn, session), session:
        assert isinstance(conn, own)
        session.add(Seat(number=1))
    assert sold(dsn) == [1]


def test_it_never_borrows_for_itself(stack, dsn):
    with borrowed(stack, dsn) as (_, session):
        assert session.scalar(select(func.abs(-1))) == 1
    with pytest.raises(exc.SQLAlchemyError, match="gone back to the pool"):
        session.scalar(select(1))


def test_nothing_can_be_added_once_the_borrow_has_ended(stack, dsn):
    with borrowed(stack, dsn) as (_, session):
        pass
    with pytest.raises(errors.ReleasedConnection):
        session.add(Seat(number=1))


def test_what_cannot_work_is_refused(stack, dsn):
    with pytest.raises(TypeError, match="a borrowed connection"):
        session_on(stack.pool(dsn))
    with borrowed(stack, dsn) as (conn, session):
        with pytest.raises(TypeError, match="takes a subclass of"):
            session_on(conn, Session if stack.awaits else AsyncSession)
        with pytest.raises(exc.ArgumentError, match="set graph on that"):
            session.connection(execution_options={"graph": "north"})
        with pytest.raises(exc.SQLAlchemyError, match="not on a statement"):
            session.execute(select(1), execution_options={"deadline": 1})


# The session's own commit, rollback, savepoint and close.


def test_commit_and_rollback_are_the_borrow_s(stack, dsn):
    with borrowed(stack, dsn) as (conn, session):
        sell(stack, conn, 1)
        session.commit()
        assert sold(dsn) == [1]
        sell(stack, conn, 2)
        session.add(Seat(number=1))
        with pytest.raises(exc.IntegrityError):
            session.flush()
        session.rollback()
        session.add(Seat(number=3))
        session.flush()
    assert sold(dsn) == [1, 3]


@pytest.mark.parametrize("autocommit", [False, True])
def test_begin_is_a_block_that_covers_the_connection_too(stack, dsn, autocommit):
    with borrowed(stack, dsn, kwargs={"autocommit": autocommit}) as (conn, session):
        sell(stack, conn, 1)
        with pytest.raises(exc.IntegrityError), session.begin():
            sell(stack, conn, 2)
            session.add(Seat(number=1))
        with session.begin():
            session.add(Seat(number=3))
            with suppress(KeyError), session.begin_nested():
                sell(stack, conn, 4)
                raise KeyError
        assert sold(dsn) == ([1, 3] if autocommit else [])
    assert sold(dsn) == [1, 3]


def test_closing_flushes_and_leaves_the_transaction_to_the_borrow(stack, dsn):
    with borrowed(stack, dsn, kwargs={"row_factory": dict_row}) as (conn, session):
        sell(stack, conn, 1)
        with session:
            assert session.get(Seat, 1).number == 1
            session.add(Seat(number=2))
        assert stack.finish(conn.execute_query("SELECT count(*) FROM seat")).records == [(2,)]
        assert (sold(dsn), conn.row_factory) == ([], dict_row)
    assert sold(dsn) == [1, 2]


def test_a_session_that_a_handler_makes_is_flushed_by_its_close(stack, dsn):
    with borrowed(stack, dsn) as (conn, _):
        try:
            raise KeyError
        except KeyError:
            (session := another_session(conn)).add(Seat(number=1))
            session.close()
    assert sold(dsn) == [1]


@pytest.mark.parametrize("fails_in", ["the server", "Python"])
def test_a_swallowed_flush_fails_the_commit(stack, dsn, fails_in):
    with pytest.raises(errors.TransactionAborted), borrowed(stack, dsn) as (conn, session):
        sell(stack, conn, 1)
        with pytest.raises(exc.SQLAlchemyError), session:
            session.add(Seat(number=1 if fails_in == "the server" else object()))
    assert sold(dsn) == []


# The connection's commit, rollback and blocks.


@pytest.mark.parametrize("autocommit", [False, True])
@pytest.mark.parametrize("end", ["commit", "detach"])
def test_a_session_follows_the_connection_s_commit_and_rollback(stack, dsn, end, autocommit):
    with borrowed(stack, dsn, kwargs={"autocommit": autocommit}) as (conn, session), session:
        session.add(stored := Seat(number=1))
        another_session(conn).add(Seat(number=2))
        gc.collect()
        stack.finish(getattr(conn, end)())
        assert (sold(dsn), conn.autocommit) == ([1, 2], autocommit or end == "detach")
        session.add(again := Seat(number=3))
        session.flush()
        session.add(Seat(number=4))
        stack.finish(conn.rollback())
        stored.number = 5
        session.add(again)
    assert sold(dsn) == [2, 3, 5]


def test_a_change_is_stored_though_its_session_was_dropped(stack, dsn):
    with borrowed(stack, dsn) as (conn, _):
        sell(stack, conn, 1)
        seat = another_session(conn).get(Seat, 1)
        stack.finish(conn.commit())
        another_session(conn)
        gc.collect()
        seat.number = 2
        del seat
        another_session(conn)
        gc.collect()
    assert sold(dsn) == [2]


def test_a_long_borrow_keeps_no_session_that_has_no_objects(stack, dsn):
    with borrowed(stack, dsn) as (conn, _):
        sell(stack, conn, 1)
        sessions = weakref.WeakSet()
        for _ in range(20):
            sessions.add(session := another_session(conn))
            assert session.get(Seat, 1).number == 1
        gc.collect()
        assert len(sessions) <= 2


def test_a_commit_whose_flush_fails_stores_nothing(stack, dsn):
    with borrowed(stack, dsn) as (conn, session), session:
        sell(stack, conn, 1)
        session.add(Seat(number=1))
        with pytest.raises(exc.IntegrityError):
            stack.finish(conn.commit())
        session.add(Seat(number=2))
    assert sold(dsn) == [2]


@pytest.mark.parametrize("whose", ["the connection's", "another session's"])
@pytest.mark.parametrize("failure", ["a statement", "a flush", "the last flush", "Python"])
def test_a_block_undoes_what_a_session_did_in_it_and_nothing_else(stack, dsn, whose, failure):
    with borrowed(stack, dsn) as (conn, session), session:
        sell(stack, conn, 1)
        changed, again = session.get(Seat, 1), Seat(number=3)
        session.add(Seat(number=2))
        begun = block(stack, conn) if whose == "the connection's" else another_session(conn).begin()
        with pytest.raises((exc.DBAPIError, KeyError)), begun:
            session.add(again)
            session.flush()
            changed.number = 4
            session.add(Seat(number=2**40 if "flush" in failure else 5))
            if failure == "a statement":
                execute_query(session, "SELECT 1 / 0")
            elif failure == "a flush":
                session.flush()
            elif failure == "Python":
                raise KeyError
        assert changed.number == 1
        session.add(again)
    assert sold(dsn) == [1, 2, 3]


def test_a_session_that_begins_or_closes_inside_blocks_follows_them(stack, dsn):
    with borrowed(stack, dsn) as (conn, session), session:
        with suppress(KeyError), block(stack, conn):
            with block(stack, conn):
                session.add(again := Seat(number=1))
            session.add(Seat(number=2))
            raise KeyError
        session.add(again)
        with block(stack, conn), session:
            session.add(Seat(number=3))
    assert sold(dsn) == [1, 3]


def test_a_flush_that_is_swallowed_in_a_block_fails_the_block(stack, dsn):
    with borrowed(stack, dsn) as (conn, session), session:
        session.add(Seat(number=1))
        with pytest.raises(errors.TransactionAborted), block(stack, conn):
            sell(stack, conn, 2)
            with suppress(exc.SQLAlchemyError):
                session.add(Seat(number=object()))
                session.flush()
    assert sold(dsn) == [1]


# In autocommit.


def test_in_autocommit_a_flush_is_stored_whole_or_not_at_all(stack, dsn):
    with borrowed(stack, dsn, kwargs={"autocommit": True}) as (conn, session):
        sell(stack, conn, 1)
        sell(stack, conn, 2)
        first, second = session.scalars(select(Seat).order_by(Seat.number))
        first.number = 3
        session.add(Seat(number=2**40))
        with pytest.raises(exc.DataError):
            session.flush()
        session.rollback()
        session.delete(second)
        session.commit()
        assert sold(dsn) == [1]


@pytest.mark.parametrize("end", ["rollback", "failed commit", "exception", "commit", "close"])
def test_a_session_on_a_detached_connection_has_a_transaction(stack, dsn, end):
    with borrowed(stack, dsn) as (conn, session):
        stack.finish(conn.detach())
        with suppress(KeyError, exc.IntegrityError), session:
            session.execute(text("INSERT INTO seat VALUES (1)"))
            session.add(Seat(number=2))
            assert (session.scalar(select(func.count(Seat.number))), sold(dsn)) == (2, [])
            if end == "exception":
                raise KeyError
            if end == "failed commit":
                session.add(Seat(number=1))
            getattr(session, end.split()[-1])()
        sell(stack, conn, 3)
        assert sold(dsn) == ([1, 2, 3] if end in ("commit", "close") else [3])


def test_a_detached_session_holds_a_connection_only_for_more_than_a_read(stack, dsn):
    with borrowed(stack, dsn) as (conn, session), session:
        sell(stack, conn, 1)
        stack.finish(conn.detach())
        assert session.get(Seat, 1).number == 1
        assert (conn.idle, conn.autocommit) == (True, True)
        session.scalar(select(Seat).with_for_update())
        assert not conn.idle
        session.commit()
        assert [*session.scalars(select(Seat.number).execution_options(yield_per=1))] == [1]


def test_one_session_s_read_does_not_commit_another_s_work(stack, dsn):
    with borrowed(stack, dsn, kwargs={"autocommit": True}) as (conn, session):
        session.add(Seat(number=1))
        assert another_session(conn).get(Seat, 1) is None
        assert sold(dsn) == []
