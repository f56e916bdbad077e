"""Rule 5: the route's answer, once serialised, ends the transaction."""

import psycopg
import pytest

from agensgraph_pool import errors

from .adapters import differs, every_adapter, every_way, the_requests_own
from .sites import UNSERIALISABLE


async def sell_twice(db):
    await db.sell(1)
    await db.sell(1)
    return 201


async def sell_once(db):
    await db.add(1)
    return 201


@the_requests_own()
@pytest.mark.parametrize("status", [200, 303, 400, 500])
def test_a_status_below_400_commits_before_it_is_sent(site, adapter, way, status):
    async def route(db):
        await db.sell(1)
        await db.add(2)
        return status

    visit = site.get(route, way=way)
    stored = [1, 2] if status < 400 or differs(adapter, "the transaction is Django's") else []
    assert (visit.status, visit.sold_at_status, site.database.sold()) == (status, stored, stored)


@the_requests_own()
def test_set_rollback_undoes_a_success(site, way):
    async def route(request, db):
        await db.sell(1)
        await db.add(2)
        request.set_rollback()

    assert (site.get(route, way=way).status, site.database.sold()) == (200, [])


@every_adapter("a middleware runs before the commit")
def test_set_rollback_raises_once_it_is_too_late(make_site):
    async def middleware(request):
        with pytest.raises(Exception, match=r"too late|rollback flag"):
            request.set_rollback()

    site = make_site(middleware=True)
    assert (site.get(sell_once, middleware=middleware).status, site.database.sold()) == (201, [1])


@every_way("the transaction is Django's")
def test_an_explicit_commit_stands(site, way):
    async def route(db):
        await db.add(1)
        await db.commit()
        await db.sell(2)
        return 401

    assert (site.get(route, way=way).status, site.database.sold()) == (401, [1])


@the_requests_own()
def test_an_answer_that_cannot_be_serialised_commits_nothing(site, way):
    async def route(db):
        await db.sell(1)
        return UNSERIALISABLE

    assert (site.get(route, way=way).status, site.database.sold()) == (500, [])


@the_requests_own("a middleware runs before the commit")
def test_a_middleware_runs_after_the_commit_and_cannot_undo_it(make_site, way, adapter, caplog):
    async def middleware(status):
        assert (status, site.database.sold()) == (201, [1])
        return 403

    site = make_site(middleware=True)
    visit = site.get(sell_once, way=way, middleware=middleware)
    assert (visit.status, site.database.sold()) == (403, [1])
    if not differs(adapter, "the transaction is Django's"):
        assert "403" in caplog.text


@the_requests_own()
def test_a_failed_commit_is_a_500(site, way):
    assert (site.get(sell_twice, way=way).status, site.database.sold()) == (500, [])


@the_requests_own("a middleware runs before the commit")
def test_a_middleware_sees_a_failed_commit_as_the_client_does(make_site, way):
    seen = []

    async def middleware(status):
        seen.append(status)

    visit = make_site(middleware=True).get(sell_twice, way=way, middleware=middleware)
    assert (visit.status, seen) == (500, [500])


@every_adapter("the transaction is Django's")
def test_a_middleware_cannot_make_a_success_of_a_failed_commit(make_site):
    async def middleware():
        return 200

    assert make_site(middleware=True).get(sell_twice, middleware=middleware).status == 500


@the_requests_own("no handler is asked about a failed commit")
@pytest.mark.parametrize("handles", [psycopg.errors.UniqueViolation, Exception])
@pytest.mark.parametrize("status", [409, 303, 200])
def test_a_handler_gets_a_failed_commit_and_cannot_make_a_success_of_it(
    make_site, adapter, way, handles, status
):
    seen = []

    async def handler(error):
        seen.append(error)
        return status

    site = make_site(handles=handles)
    visit = site.get(sell_twice, way=way, handler=handler)
    stands = status >= 400 or differs(adapter, "the transaction is Django's")
    assert (visit.status, len(seen)) == (status if stands else 500, 1)
    assert site.database.sold() == []


@every_adapter("the transaction is Django's")
@pytest.mark.parametrize("step", ["stream", "background"])
def test_a_failed_commit_starts_no_later_work(site, step):
    async def later(db):
        await db.sell(2)

    assert (site.get(sell_twice, **{step: later}).status, site.database.sold()) == (500, [])


@every_way()
def test_a_busy_pool_invites_a_retry_only_if_nothing_is_stored(site, way):
    async def nothing_stored(db):
        await db.sell(1)
        raise errors.PoolTimeout

    async def stored():
        async with site.borrow("session_on" if way == "conn" else way) as db:
            await db.sell(2)
        raise errors.PoolTimeout

    visits = [site.get(route, way=way) for route in (nothing_stored, stored)]
    seen = [(each.status, "retry-after" in each.headers) for each in visits]
    assert (seen, site.database.sold()) == ([(503, True), (500, False)], [2])


@the_requests_own("a middleware runs before the commit")
def test_an_error_after_the_commit_invites_no_retry(make_site, way):
    async def middleware(status):
        if status == 201:
            raise errors.PoolTimeout

    site = make_site(middleware=True)
    visit = site.get(sell_once, way=way, middleware=middleware)
    assert (visit.status, "retry-after" in visit.headers) == (500, False)
    assert site.database.sold() == [1]


@every_way()
def test_a_spent_deadline_is_a_504_and_stores_nothing(site, way, caplog):
    async def route(request, db):
        await db.sell(1)
        request.set_deadline(0.05)
        await db.run("SELECT pg_sleep(30), 'secret'")

    visit = site.get(route, way=way)
    assert (visit.status, site.database.sold()) == (504, [])
    ours = [each.getMessage() for each in caplog.records if each.name == "agensgraph_pool"]
    assert "504" in str(ours) and "secret" not in f"{ours} {visit.body}"
