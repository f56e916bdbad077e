"""What a borrow inherits from its scope."""

import asyncio
import contextvars
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, errors
from agensgraph_pool.scope import Scope
from tests.driving import eventually, value

WHOSE = "MATCH (n:v) RETURN n.of"
TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"


def one(pool, query, **options):
    return pool.execute_query(query, **options).records[0][0]


@pytest.mark.cypher
def test_every_way_to_borrow_inherits_the_graph_and_an_explicit_one_wins(pools, dsn, tenants):
    pool = pools.open(dsn, 2, graph="a")
    with pool.scope(graph="b"):
        assert one(pool, WHOSE) == "b"
        assert pool.run_transaction(lambda conn: value(conn, WHOSE)) == "b"
        with pool.connection() as conn:
            assert value(conn, WHOSE) == "b"
        conn = pool.getconn()
        assert value(conn, WHOSE) == "b"
        pool.putconn(conn)
        assert one(pool, WHOSE, graph="a") == "a"
        with pool.scope(inherit=False):
            assert one(pool, WHOSE) == "a"
        with pool.scope(deadline=5):
            assert one(pool, WHOSE) == "b"
    assert one(pool, WHOSE) == "a"


def test_settings_merge_by_name_and_reach_only_their_pool(pools, dsn):
    pool, other = pools.open(dsn), pools.open(dsn)
    both = f"{TENANT} || current_setting('work_mem')"
    with pool.scope(settings={"app.tenant": "north", "work_mem": "5MB"}):
        assert one(pool, both, settings={"WORK_MEM": "6MB"}) == "north6MB"
        with pool.scope(settings={"work_mem": "7MB"}):
            assert one(pool, both) == "north7MB"
        assert one(other, both) == "4MB"
    assert one(pool, both) == "4MB"


def test_the_deadline_reaches_every_pool_and_an_explicit_one_wins(keeping, dsn):
    pool, other = keeping.open(dsn), keeping.open(dsn)
    with pool.scope(deadline="0.3"):
        with pytest.raises(errors.DeadlineExceeded):
            other.execute_query("SELECT pg_sleep(20)")
        time.sleep(0.1)
        with pytest.raises(errors.DeadlineExceeded):
            other.execute_query("SELECT 1")
        assert one(other, "SELECT 1", deadline=Deadline(20)) == 1


@pytest.mark.parametrize("require_scope", [True, False])
def test_a_task_that_outlives_its_scope_loses_the_deadline_and_the_tenant(dsn, require_scope):
    async def job(pool, scope_ended):
        async with pool.connection() as conn:
            await scope_ended.wait()
            await conn.execute("SELECT pg_sleep(0.6)")
            assert (await conn.execute_query(TENANT)).records == [("north",)]
        return (await pool.execute_query(TENANT)).records

    async def main():
        async with AsyncConnectionPool(dsn, min_size=1, require_scope=require_scope) as pool:
            ended = asyncio.Event()
            async with pool.scope(0.5, settings={"app.tenant": "north"}):
                task = asyncio.create_task(job(pool, ended))
                await asyncio.sleep(0.01)
            ended.set()
            return await task

    if require_scope:
        with pytest.raises(errors.TenantError, match=r"pool\.scope\(settings=\.\.\.\)"):
            asyncio.run(main())
    else:
        assert asyncio.run(main()) == [("north",)]


def after(scope):
    """The context of a task that began in `scope`, which has ended."""
    with scope:
        return contextvars.copy_context()


def in_scope(pool, query, **options):
    with pool.scope(**options):
        return one(pool, query)


def test_late_work_must_give_every_part_anew_and_keeps_other_settings(dsn, caplog):
    who = f"{TENANT} || current_user || current_setting('work_mem')"
    with ConnectionPool(dsn, min_size=1) as pool:
        tenant = {"app.tenant": "north", "role": "pg_monitor"}
        late = after(pool.scope(settings=tenant | {"work_mem": "5MB"}))
        with pytest.raises(errors.TenantError, match="the role would come from"):
            late.run(in_scope, pool, who, settings={"app.tenant": "south"})
        assert late.run(in_scope, pool, who, settings=tenant) == "northpg_monitor5MB"
        assert late.run(one, pool, who, settings=tenant) == "northpg_monitor5MB"
        assert late.run(in_scope, pool, TENANT, inherit=False) == ""
        assert after(pool.scope(settings={"work_mem": "5MB"})).run(one, pool, TENANT) == ""
    assert "the role would come from" in caplog.text
    assert "pg_monitor" not in caplog.text


def test_late_work_cannot_drop_the_role_that_its_request_was_never_asked_for(dsn, graph):
    with ConnectionPool(dsn, min_size=1) as pool:
        request = Scope(request=True)
        request.assign(pool, lambda: graph, lambda: {"role": "pg_monitor"})
        with pytest.raises(errors.TenantError, match="the settings would come from"):
            after(request).run(one, pool, TENANT, graph="north")


def test_without_require_scope_late_work_asks_its_request_s_function(dsn):
    with ConnectionPool(dsn, min_size=1, require_scope=False) as pool:
        request = Scope(request=True)
        request.assign(pool, settings=lambda: {"app.tenant": "north"})
        assert after(request).run(one, pool, TENANT) == "north"


def test_a_job_that_starts_its_successor_inside_its_scope_makes_no_chain(dsn):
    def job(number):
        with pool.scope(30, settings={"app.tenant": str(number)}) as scope:
            scope.note_commit()
            return contextvars.copy_context(), len(list(scope.lineage()))

    with ConnectionPool(dsn, min_size=1) as pool:
        context = contextvars.Context()
        for number in range(3000):
            context, depth = context.run(job, number)
        assert depth == 2
        assert context.run(in_scope, pool, TENANT, settings={"app.tenant": "last"}) == "last"
        with pytest.raises(errors.TenantError):
            context.run(one, pool, TENANT)


def test_a_connection_has_one_tenant_and_can_always_roll_back(keeping, dsn, stored):
    pool = keeping.open(dsn)
    with pool.scope(settings={"app.tenant": "north"}):
        conn = pool.getconn()
        conn.execute("INSERT INTO t VALUES (1)")
        conn.execute("SAVEPOINT s")
    assert value(conn, TENANT) == "north"
    with pool.scope(settings={"app.tenant": "south"}):
        for refused in (lambda: conn.execute(TENANT), conn.commit, conn.detach):
            with pytest.raises(errors.TenantError, match=r"another app\.tenant"):
                refused()
        conn.execute("ROLLBACK TO SAVEPOINT s")
        conn.rollback()
        conn.settings = {"app.tenant": "west"}
        assert value(conn, TENANT) == "west"
    pool.putconn(conn)
    assert stored() == []


def test_a_connection_from_outside_takes_no_tenant_from_a_scope(keeping, dsn, graph):
    pool = keeping.open(dsn, graph=graph)
    with pool.connection() as conn:
        with pool.scope(graph=graph, settings={"work_mem": "5MB"}):
            assert value(conn, "SHOW work_mem") == "4MB"
        with pool.scope(settings={"role": "pg_monitor"}), pytest.raises(errors.TenantError):
            conn.execute("SELECT 1")


def test_a_connection_that_tracks_the_scope_takes_and_drops_its_parts(keeping, dsn):
    pool = keeping.open(dsn)
    with pool.connection() as conn:
        conn.borrow.track_scope()
        for name in ("north", "south"):
            with pool.scope(20, settings={"app.tenant": name}):
                assert (value(conn, TENANT), conn.deadline.total) == (name, 20)
        assert (value(conn, TENANT), conn.deadline.total) == ("", float("inf"))


def test_a_thread_inherits_only_if_it_carries_the_context(dsn):
    with ConnectionPool(dsn, min_size=1) as pool, ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        with pool.scope(settings={"app.tenant": "north"}):
            assert (
                thread.submit(contextvars.copy_context().run, one, pool, TENANT).result() == "north"
            )
            assert thread.submit(one, pool, TENANT).result() == ""


@pytest.mark.parametrize("hook", ["configure", "reset"])
def test_the_pools_own_hooks_run_outside_any_scope(pools, dsn, hook):
    seen = []
    with ConnectionPool(dsn, min_size=1) as other, other.scope(settings={"app.tenant": "north"}):
        pool = pools.open(dsn, **{hook: lambda conn: seen.append(one(other, TENANT))})
        pool.execute_query("SELECT 1")
        assert set(eventually(lambda: seen)) == {""}


def test_a_scope_learns_of_writes_but_not_of_reads_or_hooks(keeping, dsn, stored):
    pool = keeping.open(dsn, setup=lambda conn: conn.execute("SELECT txid_current()"))
    with pool.scope() as scope:
        pool.execute_query("SELECT n FROM t")
        assert not scope.may_have_committed
        with pool.scope(inherit=False):
            pool.execute_query("INSERT INTO t VALUES (1)")
        assert scope.may_have_committed


def test_a_chooser_borrows_outside_the_scope_and_its_failure_is_raised(keeping, dsn):
    pool, directory = keeping.open(dsn), ConnectionPool(dsn, min_size=1, open=True)
    target, answers = getattr(pool, "target", pool), [KeyError("nobody"), None, "north"]

    def choose():
        assert one(directory, TENANT) == ""
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer and {"app.tenant": answer}

    scope = Scope(request=True)
    scope.assign(target, settings=choose)
    scope.assign(directory, settings={"app.tenant": "the directory's"})
    with directory, scope:
        assert pool.try_getconn() is None
        with pytest.raises(KeyError, match="nobody"):
            one(pool, TENANT)
        assert [one(pool, TENANT) for _ in range(3)] == ["", "north", "north"]


def test_a_choosers_borrow_spends_the_scopes_time(dsn):
    with ConnectionPool(dsn, min_size=1) as pool, Scope(0.3) as scope:
        scope.assign(pool, settings=lambda: one(pool, "SELECT pg_sleep(30)"))
        with pytest.raises(errors.DeadlineExceeded):
            pool.execute_query("SELECT 1")


def test_an_async_chooser_serves_a_sync_pool_from_a_thread_and_is_refused_on_the_loop(dsn):
    async def choose():
        await asyncio.sleep(0)
        return {"app.tenant": "north"}

    async def main(pool):
        scope = Scope(5)
        scope.assign(pool, settings=choose)
        with scope:
            with pytest.raises(RuntimeError, match="is async"):
                one(pool, TENANT)
            return await asyncio.to_thread(one, pool, TENANT)

    with ConnectionPool(dsn, min_size=1) as pool:
        assert asyncio.run(main(pool)) == "north"


def test_a_scope_left_in_another_context_says_that_it_did_not_hold(dsn):
    scope = ConnectionPool(dsn).scope(graph="north")
    contextvars.copy_context().run(scope.__enter__)
    with pytest.raises(RuntimeError, match="ran outside"):
        contextvars.copy_context().run(scope.__exit__, None)


def test_each_fetch_of_a_streaming_scope_gets_the_budget_anew(keeping, dsn):
    pool, query = (
        keeping.open(dsn),
        "SELECT pg_sleep(0.15), repeat('x', 9000) FROM generate_series(1, 5)",
    )
    with pool.scope(0.6) as scope, pool.connection() as conn:
        scope.start_streaming()
        assert len(list(conn.stream(query, size=1))) == 5
        assert len(list(conn.cursor().stream(query))) == 5
        with pytest.raises(errors.DeadlineExceeded):
            conn.execute("SELECT pg_sleep(20)")
        conn.rollback()


def test_a_named_cursor_closes_quietly_under_another_tenant(pools, dsn, caplog):
    pool = pools.open(dsn, 1)
    with pool.scope(settings={"app.tenant": "north"}), pool.connection() as conn:
        cursor = conn.cursor("rows")
        cursor.execute("SELECT 1")
        with pool.scope(settings={"app.tenant": "south"}):
            cursor.close()
            assert not caplog.records
            with pytest.raises(errors.TenantError):
                conn.execute("SELECT 1")
        assert value(conn, "SELECT count(*) FROM pg_cursors WHERE name = 'rows'") == 0


@pytest.mark.parametrize("undone", [False, True])
@pytest.mark.parametrize("read", ["fetchone", "fetchmany", "fetchall", "scroll"])
def test_a_named_cursor_reads_as_the_tenant_that_opened_it(pools, dsn, read, undone):
    north, south = ({"app.tenant": it} for it in ("north", "south"))
    with pools.open(dsn, 1).connection(settings=north) as conn:
        cursor = conn.cursor("rows")
        cursor.execute(
            "SELECT n FROM generate_series(1, 9) AS n "
            "WHERE (ARRAY['north', 'south'])[n % 2 + 1] = current_setting('app.tenant')"
        )
        assert cursor.fetchone() == (2,)
        conn.settings = south
        assert value(conn, TENANT) == "south"
        with conn.transaction(force_rollback=undone):
            if read == "scroll":
                cursor.scroll(1)
            else:
                expected = {"fetchone": (4,), "fetchmany": [(4,)], "fetchall": [(4,), (6,), (8,)]}
                assert getattr(cursor, read)() == expected[read]
        assert value(conn, TENANT) == "south"
        assert cursor.fetchall() == ([] if read == "fetchall" else [(6,), (8,)])


def test_a_stream_reads_as_the_tenant_that_opened_it(pools, dsn):
    with pools.open(dsn, 1).connection(settings={"app.tenant": "north"}) as conn:
        seen = []
        for (tenant,) in conn.stream(f"{TENANT} FROM generate_series(1, 3)", size=1):
            seen.append(tenant)
            conn.settings = {"app.tenant": "south"}
            assert value(conn, TENANT) == "south"
        assert seen == ["north"] * 3


def yields_in_scope(pool, **options):
    with pool.scope(**options):
        yield


def test_a_scope_that_another_context_ended_lends_nothing_under_its_tenant(pools, dsn):
    pool = pools.open(dsn, 1)
    with pool.scope(settings={"app.tenant": "north"}):
        next(timed := yields_in_scope(pool, deadline=30))
        contextvars.copy_context().run(timed.close)
        assert one(pool, TENANT) == "north"
        next(rows := yields_in_scope(pool, settings={"app.tenant": "south"}))
        contextvars.copy_context().run(rows.close)  # As asyncio does with an async generator.
        with pytest.raises(errors.TenantError):
            one(pool, TENANT)
    assert one(pool, TENANT) == ""


@pytest.mark.parametrize("outer", ["", "main"])
def test_scopes_left_out_of_order_lend_nothing_until_all_have_ended(pools, dsn, outer):
    pool = pools.open(dsn, 1)
    with pool.scope(settings={"app.tenant": outer} if outer else None):
        blocks = [yields_in_scope(pool, settings={"app.tenant": name}) for name in "abc"]
        for block in blocks:
            next(block)
        for block in blocks[:2]:
            block.close()
            with pytest.raises(errors.TenantError):
                one(pool, TENANT)
        blocks[2].close()
        assert one(pool, TENANT) == outer


def test_requests_that_each_start_in_the_last_ones_context_make_no_chain():
    def serve():
        scope = Scope(request=True)
        scope.open()
        scope.note_commit()
        carried = contextvars.copy_context()  # As a server does that resumes reading its socket.
        scope.close()
        return scope, carried

    context = contextvars.Context()
    for _ in range(3000):
        scope, context = context.run(serve)
    assert len(list(scope._chain())) == 2
