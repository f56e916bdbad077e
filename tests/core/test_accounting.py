"""Any sequence of borrows, returns and mishaps keeps the pool's books."""

import gc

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

from agensgraph_pool import errors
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
