"""Rule 1: a tenant holds while its scope is open."""

import gc
import multiprocessing
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextvars import Context, copy_context

import pytest

from .adapters import every_adapter, every_way
from .database import NOBODY, outcome, until
from .sites import result_of


def afterwards(site, work, queries=True, **options):
    """What `work` gives, in a task that a request started, once the request has ended."""
    ended, tasks = threading.Event(), []

    async def later():
        await until(ended.is_set)
        return await outcome(work())

    async def route():
        if queries:
            await site.who("conn")
        tasks.append(site.spawn(later))

    assert site.get(route, **options).status == 200
    ended.set()
    return site.result(tasks[0])


@every_way()
@pytest.mark.parametrize("tenant", ["north", None])
@pytest.mark.parametrize("queries", [True, False])
def test_work_that_outlives_its_request_is_refused(site, way, tenant, queries, caplog):
    assert afterwards(site, lambda: site.who(way), queries, tenant=tenant) == "refused"
    assert any(each.name.startswith("agensgraph_pool") for each in caplog.records)


@every_way()
def test_work_that_outlives_its_request_says_whose_it_is(site, way):
    async def work():
        with site.scope("south"):
            seen = [await site.who(way)]
        with site.pool.scope(inherit=False):
            seen.append(await site.who(way))
        return [*seen, await site.who(way, **site.database.parts("south"))]

    assert afterwards(site, work) == ["south", NOBODY, "south"]


@every_way()
def test_one_part_from_an_ended_scope_is_enough_to_refuse(site, way):
    async def work():
        with site.pool.scope(graph=site.database.graph("south"), settings={"app.tenant": "south"}):
            return await site.who(way)

    assert afterwards(site, work) == "refused"


@every_way()
def test_a_shared_worker_never_serves_one_tenant_as_another(site, way):
    """As a scheduler's, a queue's or a store's, which the first request to need it starts."""
    jobs, answers, workers = [], [], []

    async def worker():
        for number in range(2):
            await until(lambda number=number: len(jobs) > number)
            answers.append(await outcome(site.who(way)))

    async def route(request):
        if not workers:
            workers.append(site.spawn(worker))
        jobs.append(request.tenant)
        await until(lambda: len(answers) == len(jobs) or workers[0].done())

    assert [site.get(route, tenant=each).status for each in ("north", "south")] == [200, 200]
    site.result(workers[0])
    assert answers == ["north", "refused"]


@every_way()
def test_a_task_that_outlives_a_job_s_scope_is_refused(site, way):
    ended = threading.Event()

    async def later():
        await until(ended.is_set)
        return await outcome(site.who(way))

    async def job():
        with site.scope("north"):
            task = site.spawn(later)
        ended.set()
        return await result_of(task)

    assert site.do(job) == "refused"


@every_way()
@pytest.mark.parametrize("step", ["stream", "background"])
def test_streams_and_background_tasks_are_inside_the_request(site, way, step):
    seen = []

    async def route():
        pass

    async def later(db):
        seen.extend([await db.who(), await site.who(way)])

    visit = site.get(route, way=way, **{step: later})
    assert (visit.status, visit.error, seen) == (200, None, ["north", "north"])


@every_way()
def test_a_service_without_tenants_notices_nothing(make_site, way):
    site = make_site(tenants=False)
    assert afterwards(site, lambda: site.who(way)) == NOBODY


@every_adapter()
def test_require_scope_turns_the_rule_off(make_site):
    site = make_site(require_scope=False)
    assert afterwards(site, lambda: site.who("conn")) == "north"


_inherited = {}


def _in_the_child(name):
    return _inherited[name]()


@every_adapter()
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_counts_the_request_as_ended(site):
    async def as_south():
        with site.scope("south"):
            return await site.who("engine")

    async def job():
        return [await outcome(site.who("engine")), await as_south()]

    async def route(request):
        request.set_deadline(0.1)
        began.append(time.monotonic())
        processes.submit(int)  # It forks here.
        request.set_deadline(30)
        await until(lambda: time.monotonic() > began[0] + 0.1)
        seen.extend(await result_of(processes.submit(_in_the_child, "job")))

    began, seen, _inherited["job"] = [], [], site.blocking(job)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as processes:
        visit = site.get(route)
    assert (visit.status, seen) == (200, ["refused", "south"]), visit


@every_adapter()
def test_a_job_can_start_its_successor_inside_its_own_scope_for_ever(site):
    def job():
        with site.scope("south"):
            return copy_context()

    async def last():
        with site.scope("north"):
            return await site.who("conn")

    context = Context()
    for _ in range(1500):
        context = context.run(job)
    assert context.run(site.do, last) == "north"


@every_way(ways=("engine", "session_on"))
def test_a_long_scope_keeps_no_session_that_has_ended(site, way):
    sessions = weakref.WeakSet()

    async def once():
        async with site.borrow(way) as db:
            await db.who()
            sessions.add(getattr(db.target, "sync_session", db.target))

    async def job():
        with site.scope("north"):
            for _ in range(6):
                await once()
            gc.collect()
            return len(sessions)

    assert site.do(job) <= 1
