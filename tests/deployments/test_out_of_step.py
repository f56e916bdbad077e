"""Whatever the peer does to one message, a borrow ends in time and reads only its own rows."""

import faulthandler
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from agensgraph_pool import ConnectionPool, Deadline
from tests.deployments.proxies import Meddler, delay, drop, repeat, repeat_later, start_copy
from tests.driving import ask, backends, eventually

INSERT = "INSERT INTO marks VALUES (%s)"
marks = (f"mark {number}" for number in itertools.count())


@pytest.fixture
def meddler(dsn):
    # A wait inside libpq keeps the interpreter's lock, so only a timer written in C can end it.
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    with Meddler(dsn) as meddler:
        yield meddler
    faulthandler.cancel_dump_traceback_later()


def statement(conn, mark):
    return conn.execute("SELECT %s::text", (mark,), prepare=True).fetchall()


def script(conn, mark):
    return conn.execute(f"SELECT '{mark}'; SELECT 'another'").fetchall()


def copy_out(conn, mark):
    with conn.cursor().copy(f"COPY (SELECT '{mark}') TO STDOUT") as copy:
        return list(copy.rows())


def copy_in(conn, mark):
    with conn.cursor().copy("COPY marks FROM STDIN") as copy:
        copy.write_row((mark,))
    return [(mark,)]


def pipeline(conn, mark):
    with conn.pipeline():
        cursors = [conn.execute("SELECT %s::text", (text,)) for text in ("another", mark)]
    return cursors[1].fetchall()


def cursor_stream(conn, mark):
    return list(conn.cursor().stream("SELECT %s::text", (mark,)))


def each_position(pool, meddler, fault, operation):
    """Gives, for each message of the reply, its type and whether the borrow went on."""
    for position in itertools.count():
        pool.execute_query("SELECT 1", deadline=Deadline(20))
        with suppress(psycopg.OperationalError), pool.connection(timeout=20) as conn:
            conn.execute("SELECT 1")  # From here on, nothing is retried on another connection.
            meddler.arm(fault, position)
            went_on = three_times(conn, meddler, operation, 0.1 if fault is drop else 20)
        meddler.disarm()
        if not meddler.hit:
            return
        yield meddler.hit, went_on


def three_times(conn, meddler, operation, seconds):
    failed = False
    for mark in itertools.islice(marks, 3):
        conn.deadline = Deadline(seconds)
        try:
            rows = operation(conn, mark)
        except (psycopg.Error, ValueError, IndexError):  # The last two come from psycopg's COPY.
            failed = True
        else:
            assert set(rows) <= {(mark,)}, meddler.hit
        meddler.disarm()
    return not (failed or conn.closed)


@pytest.mark.parametrize("fault", [drop, repeat_later, start_copy])
@pytest.mark.parametrize(
    "operation", [statement, script, copy_out, copy_in, pipeline, cursor_stream]
)
def test_no_fault_in_one_message_gives_another_statements_rows(keeping, meddler, fault, operation):
    ask(meddler.dsn, "CREATE TABLE marks (mark text)")
    pool = keeping.open(meddler.dsn, autocommit=True)
    outcomes = list(each_position(pool, meddler, fault, operation))
    assert outcomes
    # A repeat is noticed only if the client happens to read it apart from what follows.
    assert fault is repeat_later or not all(went_on for _, went_on in outcomes)


@pytest.mark.parametrize(("fault", "kinds"), [(drop, "CT"), (repeat, "CT"), (start_copy, "CTD")])
def test_a_reply_out_of_step_is_named_at_once_and_closes_the_connection(
    keeping, meddler, fault, kinds
):
    ask(meddler.dsn, "CREATE TABLE marks (mark text)")
    pool, met = keeping.open(meddler.dsn), set()
    for position in itertools.count():
        conn, error = pool.getconn(timeout=20), None
        conn.execute(INSERT, ("first",))
        meddler.arm(fault, position)
        try:
            conn.execute(INSERT, ("second",))
        except psycopg.OperationalError as caught:
            error = caught
        meddler.disarm()
        if meddler.hit in set(kinds):
            assert ("do not match" in str(error), conn.closed) == (True, True), meddler.hit
            met.add(meddler.hit)
        pool.putconn(conn)
        if meddler.hit == "C" and "T" in met:  # What is left is the end of the batch.
            break
    assert met == set(kinds)
    assert ask(meddler.dsn, "SELECT count(*) FROM marks") == 0


def test_a_late_message_is_no_fault(keeping, meddler):
    pool = keeping.open(meddler.dsn)
    outcomes = list(each_position(pool, meddler, delay, statement))
    assert len(outcomes) > 5
    assert all(went_on for _, went_on in outcomes)


@pytest.mark.usefixtures("meddler")
def test_cancel_gives_up_on_a_silent_peer(dsn, proxy):
    with ConnectionPool(proxy.dsn, min_size=1) as pool, ThreadPoolExecutor() as threads:
        conn = pool.getconn(timeout=10)
        threads.submit(conn.execute, "SELECT pg_sleep(30)")
        eventually(lambda: backends(dsn, "wait_event = 'PgSleep'"))
        proxy.silence()
        pytest.raises(psycopg.errors.CancellationTimeout, conn.cancel)
        proxy.cut()
