"""Rule 8: no success status hides a lost write, unless the program raised or asked for that."""

from contextlib import suppress

import pytest

from agensgraph_sqlalchemy import session_on
from tests.chaos.styles import done, within

from .adapters import every_adapter, the_requests_own
from .database import Seat, SessionHandle
from .sites import Declined

each_later_step = pytest.mark.parametrize("step", ["stream", "background"])


@the_requests_own()
def test_a_swallowed_error_that_undid_a_write_is_no_success(site, way):
    async def route(db):
        await db.sell(1)
        with suppress(Exception):
            await db.run("SELECT 1 / 0")
        return 201

    assert (site.get(route, way=way).status, site.database.sold()) == (500, [])


@every_adapter("the connection is no handle")
def test_a_swallowed_error_of_a_flush_is_no_success(site):
    async def route(db):
        await db.sell(1)
        await db.add(2**40)
        with suppress(Exception):
            await done(db.target.flush())
        return 201

    assert (site.get(route, way="session_on").status, site.database.sold()) == (500, [])


@every_adapter()
def test_an_error_inside_a_savepoint_loses_nothing_else(site):
    async def route(db):
        await db.sell(1)
        with suppress(Exception):
            async with within(db.transaction()):
                await db.run("SELECT 1 / 0")
        return 201

    assert (site.get(route).status, site.database.sold()) == (201, [1])


@the_requests_own("the transaction is Django's")
def test_a_rollback_that_the_route_asked_for_is_quiet(site, way):
    async def route(db):
        await db.sell(1)
        await db.rollback()
        await db.add(2)

    assert (site.get(route, way=way).status, site.database.sold()) == (200, [2])


@every_adapter()
def test_what_a_session_was_given_commits_with_its_block(site):
    async def route():
        async with within(site.pool.connection()) as conn:
            session_on(conn).add(Seat(number=1))

    assert (site.get(route).status, site.database.sold("north")) == (200, [1])
    site.database.clear()
    site.do(route)
    assert site.database.sold() == [1]


@every_adapter("the connection is no handle")
@each_later_step
def test_closing_a_session_after_an_error_commits_no_half(site, step):
    async def route():
        pass

    async def later(db):
        try:
            await db.sell(1)
            raise Declined
        finally:
            await db.close()

    assert (site.get(route, way="session_on", **{step: later}).status) == 200
    assert site.database.sold() == []


# Dependencies that commit after their `yield`.


async def a_block_of_the_pool(request):
    async with within(request.site.pool.connection()) as conn:
        yield request.site.handle(conn)


async def a_session_on_a_block_of_the_pool(request):
    async with within(request.site.pool.connection()) as conn:
        yield request.site.handle(conn, "session_on")


async def a_session_that_commits(request):
    async with within((db := request.site.session()).target):
        yield db
        await db.commit()


async def a_session_s_begin(request):
    async with within((db := request.site.session()).target), within(db.transaction()):
        yield db


async def an_engine_s_begin(request):
    async with within(request.site.engine.begin()) as connection:
        db = SessionHandle(request.site.database, connection)
        db.add = db.sell
        yield db


async def the_request_s_session(request):
    db = request.site.handle(await request.site.get_conn(request.native), "session_on")
    try:
        yield db
        await db.commit()
    finally:
        await db.close()


each_dependency = pytest.mark.parametrize(
    "dependency",
    [
        a_block_of_the_pool,
        a_session_on_a_block_of_the_pool,
        a_session_that_commits,
        a_session_s_begin,
        an_engine_s_begin,
        the_request_s_session,
    ],
)


async def add_one(request):
    await request.given.add(1)
    return 201


@every_adapter("no dependencies")
@each_dependency
def test_a_dependency_s_write_is_stored_before_the_status(site, dependency):
    visit = site.get(add_one, dependency=dependency)
    assert (visit.status, visit.error, visit.sold_at_status) == (201, None, [1])


@every_adapter("no dependencies")
@each_dependency
def test_a_dependency_s_failed_commit_is_no_success(site, dependency):
    async def route(request):
        await request.given.sell(1)
        return await add_one(request)

    assert (site.get(route, dependency=dependency).status, site.database.sold()) == (500, [])


@every_adapter("no dependencies")
@each_dependency
def test_a_dependency_stores_nothing_for_a_route_that_raises(site, dependency):
    async def route(request):
        await request.given.sell(1)
        raise Declined

    assert (site.get(route, dependency=dependency).status, site.database.sold()) == (500, [])


@every_adapter("no dependencies", "dependencies exit before the response")
@each_dependency
@each_later_step
def test_later_work_that_raises_does_not_undo_the_route_s_write(site, dependency, step):
    async def later():
        raise Declined

    visit = site.get(add_one, dependency=dependency, **{step: later})
    assert (visit.status, site.database.sold()) == (201, [1])


@every_adapter("no dependencies", "dependencies exit before the response")
@each_dependency
@each_later_step
def test_later_work_can_write_on_a_dependency_s_session(site, dependency, step):
    async def later(request):
        assert await request.given.who() == "north"
        await request.given.add(2)

    visit = site.get(add_one, dependency=dependency, **{step: later})
    assert (visit.status, visit.error, site.database.sold("north")) == (201, None, [1, 2])


@every_adapter("no dependencies", "dependencies exit before the response")
def test_a_dependency_that_closes_its_session_commits_no_half_of_a_failed_task(site):
    async def background(request):
        await request.given.sell(2)
        raise Declined

    visit = site.get(add_one, dependency=the_request_s_session, background=background)
    assert (visit.status, site.database.sold()) == (201, [1])


@every_adapter("no dependencies")
def test_what_a_dependency_never_commits_is_not_committed(site):
    async def dependency(request):
        async with within((db := site.session()).target):
            yield db

    async def route(request):
        await request.given.sell(1)

    assert (site.get(route, dependency=dependency).status, site.database.sold()) == (200, [])
