"""Rule 6: when the route raises, it is rolled back, and its connection dies."""

import threading
from contextlib import suppress

import pytest
from psycopg import ProgrammingError

from agensgraph_pool import errors
from tests.chaos.styles import done

from .adapters import differs, every_adapter, every_way, the_requests_own
from .database import raising, until
from .sites import Declined, result_of


async def sell_and_raise(request, db):
    request.given = db
    await db.sell(1)
    await db.add(2)
    raise Declined


@every_way()
def test_a_route_that_raises_stores_nothing(site, way):
    assert (site.get(sell_and_raise, way=way).status, site.database.sold()) == (500, [])


@the_requests_own()
@pytest.mark.parametrize("handles", [Declined, Exception])
def test_a_handler_s_success_does_not_commit_the_route_s_work(make_site, way, handles):
    async def handler():
        return 200

    site = make_site(handles=handles)
    visit = site.get(sell_and_raise, way=way, handler=handler)
    assert (visit.status, site.database.sold()) == (200, [])


@every_way("handlers cannot await")
@pytest.mark.parametrize("status", [303, 409])
def test_a_handler_s_audit_row_is_stored_for_the_route_s_tenant(make_site, way, status):
    async def handler(db):
        assert await db.who() == "north"
        await db.sell(9)
        if way != "conn":
            await db.commit()
        return status

    site = make_site(handles=Declined)
    visit = site.get(sell_and_raise, way=way, handler=handler)
    assert (visit.status, site.database.sold(), site.database.sold("north")) == (status, [9], [9])


@every_adapter()
def test_a_middleware_s_audit_row_is_stored_for_the_route_s_tenant(make_site):
    async def middleware(db):
        await db.sell(9)

    site = make_site(middleware=True)
    assert site.get(sell_and_raise, middleware=middleware).status == 500
    assert (site.database.sold(), site.database.sold("north")) == ([9], [9])


@the_requests_own("the connection is no handle", "handlers cannot await")
def test_the_route_s_connection_is_dead_in_the_handler(make_site, way):
    async def handler(request):
        async with raising(errors.ReleasedConnection):
            await request.given.sell(9)
        return 409

    site = make_site(handles=Declined)
    visit = site.get(sell_and_raise, way=way, handler=handler)
    assert (visit.status, site.database.sold()) == (409, [])


@every_adapter("the connection is no handle", "handlers cannot await")
@pytest.mark.parametrize("how", ["named", "by SQL", "by SQL, and then an error"])
def test_a_handler_has_the_tenant_that_the_route_took_or_is_refused(make_site, adapter, how):
    async def route(db):
        graph, settings = site.database.parts("south").values()
        if graph:
            await done(db.target.graph(graph))
        if how == "named":
            db.target.settings = settings
        else:
            await db.run(f"SET LOCAL ROLE {settings['role']}")
            await db.run("SET LOCAL app.tenant = 'south'")
        if how.endswith("error"):
            await db.run("SELECT 1 / 0")
        raise Declined

    async def handler(request):
        is_outside = differs(adapter, "a handler for Exception runs outside the request")
        refusal = errors.ReleasedConnection if is_outside else ProgrammingError
        with suppress(*[refusal] * how.endswith("error")):
            assert await (await request.db()).who() == "south"
        return 409

    site = make_site(handles=Exception if how.endswith("error") else Declined)
    assert site.get(route, handler=handler).status == 409


@every_adapter("the connection is no handle", "handlers cannot await")
def test_a_task_of_the_failed_route_cannot_write_beside_the_handler(make_site):
    handling, tasks = threading.Event(), []

    async def route(db):
        async def straggler():
            await until(handling.is_set)
            async with raising(errors.ReleasedConnection):
                await db.sell(2)

        await db.sell(1)
        tasks.append(site.spawn(straggler))
        raise Declined

    async def handler(db):
        await db.sell(9)
        handling.set()
        await result_of(tasks[0])
        return 409

    site = make_site(handles=Declined)
    assert (site.get(route, handler=handler).status, site.database.sold()) == (409, [9])


@the_requests_own("no dependencies")
def test_a_dependency_can_use_the_connection_until_it_exits(site, way):
    async def dependency(request):
        db = await request.db()
        try:
            yield db
        except Declined:
            await db.rollback()
            await db.sell(9)
            await db.commit()
            raise

    async def route(request):
        await request.given.sell(1)
        raise Declined

    assert site.get(route, way=way, dependency=dependency).status == 500
    assert site.database.sold() == [9]
