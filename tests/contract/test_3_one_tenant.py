"""Rule 3: a connection has one tenant."""

from contextlib import suppress

import pytest

from agensgraph_pool import errors
from tests.chaos.styles import done, within

from .adapters import differs, every_adapter, every_way, the_requests_own
from .database import outcome, refused


@every_way()
def test_each_request_has_its_own_tenant(site, way):
    seen = []

    async def route(db):
        seen.append((await db.who(), await site.who(way)))

    for tenant in ("north", None, "south"):
        site.get(route, tenant=tenant, way=way)
    assert seen == [("north",) * 2, ("the login user",) * 2, ("south",) * 2]


@every_way()
def test_a_held_connection_never_works_in_another_tenant_s_scope(site, adapter, way, caplog):
    follows = way != "engine" and differs(adapter, "the connection is no handle")

    async def route(db):
        assert await db.who() == "north"
        with site.scope("south"):
            assert await outcome(db.who()) == ("south" if follows else "refused")
        if way == "conn":
            assert await db.who() == "north"

    site.get(route, way=way)
    assert follows or any(each.name.startswith("agensgraph_pool") for each in caplog.records)


@every_way("the connection is no handle")
def test_a_commit_is_refused_there_too_and_a_rollback_is_not(site, way):
    async def route(db):
        await db.sell(1)
        with site.scope("south"):
            async with refused():
                await db.commit()
            await db.rollback()
        return 400

    assert (site.get(route, way=way).status, site.database.sold()) == (400, [])


@every_way()
def test_a_scope_that_gives_no_other_value_changes_nothing(site, way):
    async def route(db):
        await db.who()
        with site.scope("north"), site.pool.scope(deadline=20):
            assert await db.who() == "north"

    assert site.get(route, way=way).status == 200


@every_way("the connection is no handle")
@pytest.mark.parametrize("first", ["north", None])
def test_one_connection_does_not_serve_a_loop_of_scopes(site, way, first):
    async def job():
        with site.scope(first):
            if way == "engine":
                db = site.session()
            else:
                db = site.handle(conn := await done(site.pool.getconn()), way)
            await db.who()
        with site.scope("south"):
            seen = await outcome(db.who())
            await db.rollback()
            await (db.close() if way == "engine" else done(site.pool.putconn(conn)))
        return seen

    assert site.do(job) == "refused"


@every_adapter()
def test_a_session_that_commits_in_each_scope_serves_each(site):
    async def job():
        db = site.session()
        for number, tenant in enumerate(["north", "south"]):
            with site.scope(tenant):
                await db.add(number)
                await db.commit()

    site.do(job)
    assert (site.database.sold("north"), site.database.sold("south")) == ([0], [1])


@every_adapter()
@pytest.mark.parametrize("second", ["south", "north", None])
@pytest.mark.parametrize("kept", ["session", "session with a graph", "conn"])
def test_a_connection_that_one_request_left_open_serves_no_other(site, kept, second):
    """As under a `scoped_session` that is never removed."""
    held = []

    async def first():
        if kept == "conn":
            held.append(site.handle(await done(site.pool.getconn())))
            await done(held[0].target.set_autocommit(False))  # Django's pools lend with it on.
        else:
            has_graph = kept != "session" and site.database.has_graphs
            held.append(site.session(**({"graph": "north"} if has_graph else {})))
        await held[0].sell(1)

    async def next_one():
        [db] = held
        try:
            async with refused():
                await db.sell(2)
            async with refused():
                await db.commit()
        finally:
            await db.rollback()
            await (done(site.pool.putconn(db.target)) if kept == "conn" else db.close())

    site.get(first)
    assert (site.get(next_one, tenant=second).status, site.database.sold()) == (200, [])


@every_way()
def test_parts_that_a_borrow_named_hold_in_any_scope(site, way):
    async def route():
        async with site.borrow(way, **site.database.parts("south")) as db:
            assert await db.who() == "south"
            with site.scope("north"):
                await db.sell(1)
                assert await db.who() == "south"

    assert (site.get(route).status, site.database.sold("south")) == (200, [1])


@every_adapter("the connection is no handle")
def test_graph_and_settings_on_a_connection_name_a_part(site):
    async def route(db):
        if graph := site.database.graph("south"):
            await done(db.target.graph(graph))
        db.target.settings = site.database.settings("south")
        with site.scope("north"):
            assert await db.who() == "south"
        await db.sell(1)

    assert (site.get(route).status, site.database.sold("south")) == (200, [1])


@the_requests_own()
def test_a_connection_that_signed_the_user_in_gains_the_tenant(site, way):
    async def route(request, db):
        await db.who()
        await request.sign_in("south")
        assert await db.who() == "south"
        await db.add(1)

    assert site.get(route, tenant=None, way=way).status == 200
    assert site.database.sold("south") == [1]


@the_requests_own(
    "no dependencies",
    "a dependency cannot hold a scope",
    "a dependency's scope looks like the route's own",
)
def test_a_connection_gains_the_tenant_of_a_dependency_s_scope(site, way):
    async def dependency(request):
        await (db := await request.db()).who()
        async with within(site.scope("south")):
            yield db

    async def route(request):
        assert await request.given.who() == "south"
        await request.given.add(1)

    assert site.get(route, tenant=None, way=way, dependency=dependency).status == 200
    assert site.database.sold("south") == [1]


@the_requests_own()
def test_a_first_call_outside_the_tenant_costs_the_request_nothing(site, way):
    async def route(request):
        with site.pool.scope(inherit=False), suppress(errors.TenantError):
            await request.db()
        db = await request.db()
        assert await db.who() == "north"
        request.set_deadline(0.05)
        await db.run("SELECT pg_sleep(5)")

    assert site.get(route, way=way).status == 504
