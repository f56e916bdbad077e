"""Rule 2: a plain thread says whose work it does."""

from contextvars import copy_context

import pytest

from agensgraph_pool import ConnectionPool

from .adapters import every_adapter, every_way
from .database import NOBODY, outcome
from .sites import in_thread, result_of

ASYNC = "the pool is async, so no other thread can use it"


def in_a_plain_thread(site, work, carries_context=False):
    """What `work` gives in a thread that a request waits for, as with `run_in_executor`."""
    seen = []

    async def route():
        function = site.blocking(lambda: outcome(work()))
        running = (
            in_thread(copy_context().run, function) if carries_context else in_thread(function)
        )
        seen.append(await result_of(running))

    visit = site.get(route)
    assert visit.status == 200, visit
    return seen[0]


@every_way(ASYNC)
def test_a_thread_that_names_no_tenant_is_refused(site, way, caplog):
    assert in_a_plain_thread(site, lambda: site.who(way)) == "refused"
    assert any(each.name.startswith("agensgraph_pool") for each in caplog.records)


@every_way(ASYNC)
def test_a_thread_with_the_request_s_context_has_its_tenant(site, way):
    assert in_a_plain_thread(site, lambda: site.who(way), carries_context=True) == "north"


@every_way(ASYNC)
def test_a_thread_can_say_whose_work_it_does(site, way):
    async def work():
        with site.scope("south"):
            seen = [await site.who(way)]
        with site.pool.scope(inherit=False):
            seen.append(await site.who(way))
        return [*seen, await site.who(way, **site.database.parts("south"))]

    assert in_a_plain_thread(site, work) == ["south", NOBODY, "south"]


@pytest.mark.cypher
@every_adapter(ASYNC)
@pytest.mark.parametrize("given", ["graph", "settings", "deadline"])
def test_a_thread_must_give_each_part_that_requests_give(site, given):
    async def work():
        parts = site.database.parts("south") | {"deadline": 30}
        with site.pool.scope(**{given: parts[given]}):
            return await site.who("conn")

    assert in_a_plain_thread(site, work) == "refused"


@every_adapter(ASYNC, "a request chooses its tenant by a call")
def test_the_rule_holds_before_the_first_request(make_site):
    site = make_site(middleware=True)  # One that no other scenario here has visited.
    assert site.result(in_thread(site.blocking(lambda: outcome(site.who("conn"))))) == "refused"


@every_way()
def test_the_main_thread_is_left_alone(site, way):
    async def route(db):
        await db.who()

    assert site.get(route).status == 200
    assert site.do(lambda: site.who(way)) == NOBODY


@every_way(ASYNC, "no lifespan")
def test_what_the_lifespan_starts_is_left_alone(site, way):
    work = site.blocking(lambda: site.who(way))
    assert site.result(in_thread(site.startup_context.copy().run, work)) == NOBODY


@every_adapter(ASYNC)
@pytest.mark.parametrize("options", [{"tenants": False}, {"require_scope": False}], ids=str)
def test_the_rule_is_off_without_tenants_or_by_require_scope(make_site, options):
    site = make_site(**options)
    assert in_a_plain_thread(site, lambda: site.who("conn")) == NOBODY


def test_a_greenlet_can_begin_with_a_method_of_the_pool(database):
    gevent = pytest.importorskip("gevent")

    def spawn():
        try:
            return gevent.spawn(pool.execute_query, "SELECT 1").get().records
        finally:
            gevent.get_hub().destroy()

    with ConnectionPool(database.dsn, min_size=1) as pool:
        assert in_thread(spawn).result(30) == [(1,)]
