"""Rule 7: after the route, each statement commits by itself, and no connection is held."""

import threading
from contextlib import suppress
from itertools import product

import pytest

from agensgraph_pool import errors
from tests.chaos.styles import within

from .adapters import ADAPTERS, differs, every_adapter, the_requests_own
from .database import raising, until
from .sites import POOL_SIZE, Declined, in_thread


def each_later_step(*ways):
    """Each adapter, through each of `ways`, in each of its steps that come after the route."""
    inside = ("a middleware runs before the commit", "a middleware runs inside the borrow")
    chosen = [
        (adapter, way, step)
        for adapter, way, step in product(ADAPTERS, ways, ["middleware", "stream", "background"])
        if not (step == "middleware" and differs(adapter, *inside))
    ]
    return pytest.mark.parametrize(("adapter", "way", "step"), chosen)


async def sell_one(request, db):
    request.given = db
    await db.sell(1)


@each_later_step("conn")
def test_each_statement_commits_by_itself_and_holds_nothing(make_site, way, step):
    seen = []

    async def later(request):
        for number, db in [(2, request.given), (3, await request.db())]:
            await db.sell(number)
            seen.append((site.database.sold("north"), site.pool.connections_lent))

    site = make_site(middleware=step == "middleware")
    visit = site.get(sell_one, way=way, **{step: later})
    assert (visit.status, visit.error, seen) == (200, None, [([1, 2], 0), ([1, 2, 3], 0)])


@each_later_step("conn", "engine", "session_on")
def test_a_transaction_is_stored_whole_or_not_at_all(make_site, way, step):
    async def later(db):
        async with within(db.transaction()):
            await db.sell(2)
            await db.add(3)
        with suppress(Declined):
            async with within(db.transaction()):
                await db.sell(4)
                raise Declined
        assert (site.database.sold("north"), site.pool.connections_lent) == ([2, 3], 0)

    async def route():
        pass

    site = make_site(middleware=step == "middleware")
    visit = site.get(route, way=way, **{step: later})
    assert (visit.status, visit.error, site.database.sold()) == (200, None, [2, 3])


@every_adapter()
def test_a_stream_that_raises_keeps_what_it_wrote(site):
    async def stream(db):
        await db.sell(2)
        raise Declined

    visit = site.get(sell_one, stream=stream)
    assert (visit.status, visit.body, site.database.sold()) == (200, b"<", [1, 2])


@the_requests_own()
def test_open_streams_hold_no_connection(site, way):
    waiting, closing = [], threading.Event()

    async def route(db):
        await db.who()

    async def stream(db):
        waiting.append(await db.who())
        await until(closing.is_set)

    tabs = [site.start(route, way=way, stream=stream) for _ in range(POOL_SIZE + 1)]
    try:
        site.until(lambda: len(waiting) >= POOL_SIZE)
        assert site.pool.connections_lent <= 1
        site.until(lambda: len(waiting) == len(tabs))
        assert site.pool.connections_lent == 0
    finally:
        closing.set()
        assert [tab.wait().body for tab in tabs] == [b"<>"] * len(tabs)
    assert waiting == ["north"] * len(tabs)


@every_adapter()
def test_a_client_that_is_slow_to_read_holds_no_connection(site):
    reading = threading.Event()

    async def stream():
        pass

    visit = site.start(sell_one, stream=stream, reads=reading.is_set)
    site.until(lambda: visit.body)
    lent = site.pool.connections_lent
    reading.set()
    assert (lent, visit.wait().body) == (0, b"<>")


@pytest.mark.cypher
@every_adapter()
def test_idle_workers_that_wrote_hold_no_connection(site):
    wrote, ending = [], threading.Event()

    async def worker():
        with site.scope("south"):
            async with site.borrow("conn") as db:
                await db.run("CREATE (:film {title: 'Low Tide'})")
            wrote.append(True)
            await until(ending.is_set)

    async def start():
        start = site.spawn if site.is_async else lambda work: in_thread(site.blocking(work))
        return [start(worker) for _ in range(POOL_SIZE + 1)]

    workers = site.do(start)
    try:
        site.until(lambda: len(wrote) >= POOL_SIZE)
        assert site.pool.connections_lent <= 1
        site.until(lambda: len(wrote) == len(workers))
    finally:
        ending.set()
        for each in workers:
            site.result(each)


@the_requests_own("the connection is no handle")
def test_the_connection_dies_with_the_request(site, way):
    db = site.get(sell_one, way=way).given

    async def late():
        async with raising(errors.ReleasedConnection):
            await db.sell(2)

    site.do(late)
    assert site.database.sold() == [1]
