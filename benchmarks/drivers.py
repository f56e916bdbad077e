"""The ways to measure a client. Each gets it ready, then yields the function that plays a round."""

import asyncio
import gc
import re
import subprocess
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial
from statistics import fmean, median
from threading import Timer
from time import perf_counter, process_time, sleep
from typing import Any

import psutil

from agensgraph_pool import ConnectionPool
from agensgraph_pool.testing import PgBouncer, Proxy
from agensgraph_pool.testing._programs import find_pgbouncer

from . import network
from .callers import Client, LoopFactory, Threads, calling
from .clients import Setup
from .harness import Figures, Lab, Round, WrongAnswer
from .jobs import LOOKUP, MANY_VERTICES, SLOW, Job

Route = Callable[[Lab], AbstractContextManager[str]]

_RUNS_UNTIL_WARM = 12
"""psycopg prepares a statement after five runs, and the server plans it anew for six more."""


def direct(lab: Lab) -> AbstractContextManager[str]:
    return nullcontext(lab.dsn)


@contextmanager
def delayed(lab: Lab) -> Iterator[str]:
    with Proxy(lab.dsn, delay=0.001) as proxy:
        yield proxy.dsn


@cache
def pgbouncer_version() -> tuple[int, ...]:
    said = subprocess.check_output([find_pgbouncer(), "--version"], text=True)
    return tuple(map(int, re.findall(r"\d+", said.splitlines()[0])))


@contextmanager
def bounced(lab: Lab) -> Iterator[str]:
    settings = {"max_prepared_statements": 200} if pgbouncer_version() >= (1, 21) else {}
    with PgBouncer(lab.server, settings=settings) as bouncer:
        yield bouncer.dsn_for(lab.dsn)


@contextmanager
def speed(
    client: Client,
    lab: Lab,
    job: Job = LOOKUP,
    callers: int = 1,
    route: Route = direct,
    loop: LoopFactory = asyncio.new_event_loop,
    **setup: Any,
) -> Iterator[Round]:
    def play() -> Figures:
        load.repeat(seconds / 10, callers)  # It has rested while the others ran.
        start = perf_counter()
        took = load.repeat(seconds, callers)
        figures = {"µs": (perf_counter() - start) / len(took) * 1e6}
        if callers > 1:
            figures["µs p99"] = sorted(took)[int(len(took) * 0.99)] * 1e6
        return figures

    seconds = lab.pick(0.15, 0.05)
    with route(lab) as dsn, calling(client, Setup(dsn, **setup), job, loop) as load:
        load.repeat(2 * seconds, callers)
        yield play


@contextmanager
def workload(
    client: Client,
    lab: Lab,
    kinds: list[str],
    tenants: bool = False,
    route: Route = direct,
    prepares: bool = True,
) -> Iterator[Round]:
    """These kinds of statement in turn, on the large graph or on the tenants' graphs in turn.

    Cold is the mean of a new connection's first runs, while it prepares and plans.
    """

    def mean_of(job: Job) -> float:
        """In µs. Whole passes of the job, unless it is slow: then each kind equally often."""
        load.give(job)
        took = [load.call(len(kinds))]
        while sum(took) < longest and (sum(took) < 0.15 or len(took) * len(kinds) % len(job.calls)):
            took.append(load.call(len(kinds)))
        return fmean(took) / len(kinds) * 1e6

    def play() -> Figures:
        figures = {"µs": mean_of(job), **cold}
        if tenants and prepares:
            by_graph = sorted(job.calls, key=lambda call: call.graph or "")
            figures["µs one graph at a time"] = mean_of(replace(job, calls=by_graph))
        return figures

    networks = network.tenants(lab.people) if tenants else [network.large(lab.people)]
    for each in networks:
        each.load(lab.dsn)
    job = network.job(tuple(networks), tuple(kinds))
    longest = lab.pick(4 if prepares else 0.15, 0)
    with (
        route(lab) as dsn,
        calling(client, Setup(dsn, size=1, budget=60, graph=networks[0].graph), job) as load,
    ):
        runs = lab.pick(_RUNS_UNTIL_WARM, 1) * len(kinds) * len(networks)
        cold = {"µs cold": load.call(runs) / runs * 1e6} if prepares else {}
        yield play


@contextmanager
def round_trips(client: Client, lab: Lab, **setup: Any) -> Iterator[Round]:
    def play() -> Figures:
        load.repeat(0.05)
        proxy.round_trips = 0
        calls = len(load.repeat(lab.pick(0.4, 0.2)))
        return {"round trips": round(proxy.round_trips / calls, 1)}

    # The delay makes requests that are sent without waiting count once.
    with (
        Proxy(lab.dsn, delay=0.001) as proxy,
        calling(client, Setup(proxy.dsn, size=1, **setup), LOOKUP) as load,
    ):
        for _ in range(10):  # Statements are prepared at their first few runs.
            load.repeat(0)
        yield play


@contextmanager
def rested(client: Client, lab: Lab) -> Iterator[Round]:
    def play() -> Figures:
        load.repeat(0.02)
        sleep(0.5)
        return {"µs": load.repeat(0)[0] * 1e6}

    with calling(client, Setup(lab.dsn), LOOKUP) as load:
        yield play


@contextmanager
def growing(client: Client, lab: Lab) -> Iterator[Round]:
    """Sixteen borrowers each keep their connection until all have one."""

    def slow_to_connect() -> str:
        sleep(0.138)
        return lab.dsn

    def play() -> Figures:
        with ConnectionPool(slow_to_connect, min_size=1, max_size=16) as pool:
            pool.wait()
            start = perf_counter()
            with ThreadPoolExecutor(16) as threads:
                held = list(threads.map(lambda _: pool.getconn(), range(16)))
            took = perf_counter() - start
            for conn in held:
                pool.putconn(conn)
        return {"s": took}

    yield play


@contextmanager
def stalling(client: Client, lab: Lab) -> Iterator[Round]:
    """The longest that a task which ticks each millisecond is kept waiting."""

    async def tick(gaps: list[float]) -> None:
        while True:
            before = perf_counter()
            await asyncio.sleep(0.001)
            gaps.append(perf_counter() - before)

    async def fetch() -> Figures:
        async with client(Setup(lab.dsn, size=1, budget=120)) as ask:
            ticker, start = asyncio.create_task(tick(gaps := list[float]())), perf_counter()
            rows = await ask(MANY_VERTICES)
            took = perf_counter() - start
            await asyncio.sleep(0.01)
            ticker.cancel()
        if len(rows) != MANY_VERTICES.expected:
            raise WrongAnswer.of(len(rows), MANY_VERTICES.expected)
        return {"s": took, "ms stalled": max(gaps) * 1e3}

    yield lambda: asyncio.run(fetch())


@contextmanager
def growth(
    client: Client, lab: Lab, cost: Callable[[Threads, int], float], size: int
) -> Iterator[Round]:
    def play() -> Figures:
        small, large = cost(load, size // 10), cost(load, size)
        return {
            f"ms for {size // 10:,}": small * 1e3,
            f"ms for {size:,}": large * 1e3,
            "times as long": large / small,
        }

    with calling(client, Setup(lab.dsn, budget=60), LOOKUP) as load:
        cost(load, size // 10)
        yield play


def cost_of(job: Callable[[int], Job], load: Threads, size: int) -> float:
    load.give(job(size))
    return fmean(load.repeat(0.1))


def cost_of_waiters(load: Threads, count: int) -> float:
    start = perf_counter()
    load.repeat(0, count)
    return perf_counter() - start


def _megabytes() -> float:
    gc.collect()
    return float(psutil.Process().memory_info().rss / 1e6)


@contextmanager
def memory(client: Client, lab: Lab) -> Iterator[Round]:
    def borrow(count: int) -> int:
        done = 0
        while done < count:
            done += len(load.repeat(0.05))
        return done

    def play() -> Figures:
        before = _megabytes()
        return {"borrows": borrow(lab.pick(200_000, 2000)), "MB more": _megabytes() - before}

    with calling(client, Setup(lab.dsn), LOOKUP) as load:
        borrow(lab.pick(10_000, 1000))
        yield play


@contextmanager
def idle(client: Client, lab: Lab) -> Iterator[Round]:
    def play() -> Figures:
        load.repeat(0.1, 8)
        load.rest_during(partial(sleep, 1))  # The pool may still be putting connections away.
        before = process_time()
        load.rest_during(partial(sleep, seconds))
        return {"% of a core": (process_time() - before) / seconds * 100}

    seconds = lab.pick(4, 1)
    with calling(client, Setup(lab.dsn), LOOKUP) as load:
        yield play


@contextmanager
def overload(client: Client, lab: Lab, max_waiting: int = 0) -> Iterator[Round]:
    def play() -> Figures:
        peak = setup.size / fmean(load.repeat(0.5, setup.size))
        before, start = _megabytes(), perf_counter()
        outcomes = load.arrive(n / (10 * peak) for n in range(int(10 * peak * seconds)))
        # The queue has reached its full length one budget after the start.
        steady = [o for o in outcomes if setup.budget <= o.ended - start < seconds]
        served = sum(not o.error and o.seconds <= setup.budget for o in steady)
        rate = served / (seconds - setup.budget)
        return {
            "a second in time": rate,
            "% of peak": rate / peak * 100,
            "ms to refuse": median([o.seconds for o in steady if o.error] or [0]) * 1e3,
            "MB more": _megabytes() - before,
        }

    seconds = lab.pick(5, 1.5)
    setup = Setup(lab.dsn, size=4, budget=1, max_waiting=max_waiting)
    with calling(client, setup, SLOW) as load:
        yield play


def under(fault: Callable[..., Figures], client: Client, lab: Lab, **options: Any) -> Any:
    """A fault reaches every open pool, so each round opens its own."""
    return nullcontext(partial(fault, client, lab, **options))


def restart(client: Client, lab: Lab) -> Figures:
    with calling(client, Setup(lab.dsn, size=16, budget=2), LOOKUP) as load:
        load.repeat(0.1, 16)
        load.rest_during(lab.server.restart)
        return {"ms": load.repeat(0)[0] * 1e3}


def outage(client: Client, lab: Lab, seconds: float) -> Figures:
    def come_back() -> float:
        sleep(seconds)
        lab.server.start()
        return perf_counter()

    seconds = lab.pick(seconds, min(seconds, 1.5))
    with calling(client, Setup(lab.dsn, budget=15), LOOKUP) as load, ThreadPoolExecutor() as other:
        load.repeat(0.1, 8)
        load.rest_during(lab.server.stop)
        back_at = other.submit(come_back)
        outcomes = load.arrive(n / 50 for n in range(int(50 * (seconds + 1))))
    first = min(outcome.ended for outcome in outcomes if not outcome.error)
    return {
        "ms to resume": max(0, first - back_at.result()) * 1e3,
        "borrows failed": sum(bool(outcome.error) for outcome in outcomes),
    }


def silence(client: Client, lab: Lab) -> Figures:
    budget, patience = 1, lab.pick(3, 1)
    with (
        Proxy(lab.dsn) as proxy,
        calling(client, Setup(proxy.dsn, budget=budget), LOOKUP) as load,
    ):
        load.repeat(0.1)
        proxy.silence()
        rescue = Timer(budget + patience, proxy.resume)
        rescue.start()
        (outcome,) = load.arrive([0])
        rescue.cancel()
        proxy.resume()
    if (late := outcome.seconds - budget) > patience - 0.1:
        raise TimeoutError(f"still waiting {patience} s after the deadline")
    return {"ms late": max(0, late) * 1e3}
