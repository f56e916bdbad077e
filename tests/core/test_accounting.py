"""No sequence of borrows, returns, drops and interrupts loses a slot."""

import asyncio
import contextlib
import gc
import sys

import psycopg
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from agensgraph_pool import AsyncConnectionPool, Deadline, errors
from tests.driving import ask, eventually, value

holding = precondition(lambda self: self.held)
any_held = st.integers(0, 9)


class Books(RuleBasedStateMachine):
    def __init__(self, pools, dsn):
        super().__init__()
        self.dsn, self.pool = dsn, pools.open(dsn, max_size=3, autocommit=True)
        self.held, self.retired, self.seen = [], set(), set()
        self.requests = self.refusals = self.generation = 0

    def take(self, index):
        return self.held.pop(index % len(self.held))

    @rule()
    def borrow(self):
        self.requests += 1
        if len(self.held) >= self.pool.max_size:
            self.refusals += 1
            pytest.raises(errors.PoolTimeout, self.pool.getconn, timeout=0.01)
            return
        conn = self.pool.getconn(timeout=20)
        pid = value(conn, "SELECT pg_backend_pid()")
        assert pid not in self.retired | {held_pid for _, held_pid in self.held}
        assert not value(conn, "SELECT current_setting('app.mark', true)")
        conn.execute("SELECT set_config('app.mark', 'x', false)")
        self.held.append((conn, pid))
        self.seen.add(pid)

    @holding
    @rule(index=any_held, in_transaction=st.booleans())
    def give_back(self, index, in_transaction):
        conn, _ = self.take(index)
        if in_transaction:
            conn.execute("BEGIN")
        self.pool.putconn(conn)
        pytest.raises(errors.ReleasedConnection, self.pool.putconn, conn)

    @holding
    @rule(index=any_held)
    def drop(self, index):
        self.retired.add(self.take(index)[1])
        gc.collect(1)

    @holding
    @rule(index=any_held)
    def kill(self, index):
        conn, pid = self.take(index)
        ask(self.dsn, "SELECT pg_terminate_backend(%s)", (pid,))
        eventually(
            lambda: not ask(self.dsn, "SELECT count(*) FROM pg_stat_get_activity(%s)", (pid,))
        )
        self.pool.putconn(conn)

    @rule(drains=st.booleans())
    def retire(self, drains):
        self.retired |= self.seen
        self.pool.drain() if drains else self.pool.invalidate()
        self.generation += not drains

    @rule()
    def check(self):
        self.pool.check()

    @invariant()
    def the_figures_add_up(self):
        stats = self.pool.get_stats()
        assert len(self.held) <= stats["pool_size"] <= stats["pool_max"]
        assert (stats["requests_num"], stats["requests_errors"]) == (self.requests, self.refusals)
        assert (stats["generation"], stats["requests_waiting"]) == (self.generation, 0)

    def teardown(self):
        self.held += [(self.pool.getconn(timeout=20), 0) for _ in range(3 - len(self.held))]
        for conn, _ in self.held:
            self.pool.putconn(conn)
        self.pool.close()


def test_the_books_balance(pools, dsn):
    quick = settings(max_examples=12, stateful_step_count=25)
    run_state_machine_as_test(lambda: Books(pools, dsn), settings=quick)


def test_a_dropped_handle_loses_no_slot_and_commits_nothing(pools, dsn, stored):
    pool = pools.open(dsn)
    for _ in range(3):
        pool.getconn(timeout=10).execute("INSERT INTO t VALUES (1)")
        gc.collect()
    assert pool.execute_query("SELECT count(*) FROM t").records == [(0,)]


@pytest.mark.parametrize("pools", ["ConnectionPool"], indirect=True)
def test_a_handle_dropped_after_an_error_needs_no_garbage_collection(pools, dsn):
    def fail_and_forget():
        with contextlib.suppress(psycopg.DataError):
            pool.getconn().execute_query("SELECT 1 / 0")

    pool = pools.open(dsn)
    gc.disable()
    try:
        fail_and_forget()
        assert pool.execute_query("SELECT 1", deadline=Deadline(5)).records == [(1,)]
    finally:
        gc.enable()


def test_cancellation_at_any_point_loses_no_slot(dsn):
    async def borrow(pool):
        async with pool.connection(timeout=20) as conn, conn.transaction():
            await conn.execute_query("SELECT 1")

    async def main():
        async with AsyncConnectionPool(dsn, min_size=2, max_size=2) as pool:
            for steps in range(60):
                tasks = [asyncio.create_task(borrow(pool)) for _ in range(4)]
                for task in tasks:
                    for _ in range(steps):
                        await asyncio.sleep(0)
                    task.cancel()
                outcomes = await asyncio.gather(*tasks, return_exceptions=True)
                assert not [outcome for outcome in outcomes if isinstance(outcome, Exception)]
                async with pool.connection(timeout=10), pool.connection(timeout=10):
                    pass

    asyncio.run(main())


# An interrupt that lands in a finalizer is reported, not raised.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("pools", ["ConnectionPool", "NullConnectionPool"], indirect=True)
def test_a_keyboard_interrupt_at_any_call_of_a_borrow_loses_no_slot(pools, dsn):
    pool, interrupted = pools.open(dsn, autocommit=pools.keeps), 0

    def interrupt_at(step):
        def profiler(frame, event, argument):
            nonlocal step
            if event in ("call", "c_return") and (step := step - 1) == 0:
                raise KeyboardInterrupt

        return profiler

    for step in range(1, 2000):
        try:
            sys.setprofile(interrupt_at(step))
            with pool.connection(deadline=Deadline(20)) as conn, conn.transaction():
                conn.execute_query("SELECT 1")
            sys.setprofile(None)
            if step > interrupted + 20:
                break
        except KeyboardInterrupt:
            interrupted = step
        assert pool.execute_query("SELECT 2", deadline=Deadline(5)).records == [(2,)], step
        assert pool.get_stats()["pool_size"] <= 1
    assert interrupted > 50
