"""Every case: who takes part, how they are measured, and the goals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import uvloop

from . import apps, clients, drivers, features, jobs, network, web
from .callers import Client
from .harness import Case, Contender, Figures


@dataclass(frozen=True)
class Entry:
    name: str
    client: Client
    ours: bool = False
    goals: Figures = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    """The driver's options that differ from those of the case."""

    def by(self, times: float, p99: bool = False) -> "Entry":
        """This peer, with the goal that ours is `times` as fast, and perhaps no worse at p99."""
        return replace(self, goals={"µs": times} | ({"µs p99": 1} if p99 else {}))

    def using(self, **options: Any) -> "Entry":
        return replace(self, client=partial(self.client, **options))


def case(
    name: str, title: str, driver: Callable[..., Any], *entries: Entry, **options: Any
) -> Case:
    """`options` are those of a Case, and the rest go to the driver."""
    own = {key: options.pop(key) for key in list(options) if key in Case.__dataclass_fields__}
    contenders = [
        Contender(e.name, partial(driver, e.client, **{**options, **e.options}), e.ours, e.goals)
        for e in entries
    ]
    return Case(name, title, contenders, **own)


def race(
    name: str, title: str, *entries: Entry, by: Callable[..., Any] = drivers.speed, **options: Any
) -> Case:
    return case(name, title, by, *entries, **options)


def wide(name: str, title: str, ours: Entry, *peers: Entry, **options: Any) -> Case:
    """A race in which ours may be slower than none of the peers."""
    options.setdefault("rounds", 5)
    return race(name, title, ours, *(peer.by(1) for peer in peers), **options)


OURS = Entry("ours, connection()", clients.graph_pool, ours=True)
DIRECT = Entry("ours, execute_query()", partial(clients.graph_pool, use=None), ours=True)
OFFICIAL = Entry("official", partial(clients.graph_pool, official=True))
UNPREPARED = replace(OFFICIAL.using(prepare_threshold=None), name="official, unprepared")
GUARDED = Entry("psycopg-pool, check and SET", clients.plain_pool)
LOCAL = Entry("psycopg-pool, check and SET LOCAL", clients.plain_local_pool)
BARE = Entry("psycopg-pool, bare", partial(clients.plain_pool, guarded=False))
ENGINE = Entry("ours", clients.our_engine, ours=True)
STOCK_ENGINE = Entry("SQLAlchemy, ping and SET", clients.stock_engine)
LIBPQ = Entry("libpq alone", clients.libpq)

A_OURS = replace(OURS, client=clients.async_graph_pool)
A_DIRECT = replace(DIRECT, client=partial(clients.async_graph_pool, block=False))
A_OFFICIAL = replace(OFFICIAL, client=partial(clients.async_graph_pool, official=True))
A_BARE = replace(BARE, client=clients.async_bare_pool)
ASYNCPG = Entry("asyncpg", clients.asyncpg_pool)

SYNC = (OURS, OFFICIAL, GUARDED)
ASYNC = (A_OURS, A_OFFICIAL, ASYNCPG)
BOTH = (replace(OURS, name="ours, sync"), replace(A_OURS, name="ours, async"))


def wired(app: Callable[..., Any], name: str, wiring: str) -> Entry:
    return Entry(name, partial(app, wiring), ours=wiring == "ours")


def asgi(app: Callable[..., Any]) -> list[Entry]:
    peers = [wired(app, f"{peer}, by hand", peer) for peer in ("official", "asyncpg")]
    return [wired(app, "ours", "ours"), *peers]


F_OURS, F_OFFICIAL, F_ASYNCPG = FASTAPI = asgi(apps.fastapi_app)
D_OURS, D_LIMITED, D_CHECKED = DJANGO = [
    wired(apps.django_app, "ours", "ours"),
    wired(apps.django_app, "stock pool, checks and SET", "limited"),
    wired(apps.django_app, "stock pool, checks", "checked"),
]

D_ORM = [entry.using(orm=1) for entry in DJANGO]
AUTOCOMMIT: dict[str, Any] = {"autocommit": True}

# fmt: off
HEADLINE = [
    race("sync", "Sync",
         OURS, DIRECT, OFFICIAL.by(4), STOCK_ENGINE.by(2), GUARDED.by(2), BARE.by(1), LIBPQ,
         rounds=9),
    race("one-task", "Async, 1 task",
         A_OURS, A_DIRECT, A_OFFICIAL.by(4), ASYNCPG.by(2), A_BARE, rounds=9),
    race("tasks", "64 tasks, 8 connections",
         A_OURS, A_DIRECT, A_OFFICIAL.by(4), ASYNCPG.by(2, p99=True), A_BARE, callers=64, rounds=9),
    race("threads", "32 threads, 8 connections",
         OURS, OFFICIAL, GUARDED.by(2), STOCK_ENGINE, callers=32),
    race("delay", "Async, 1 ms of delay each way",
         A_OURS, A_OFFICIAL, ASYNCPG.by(3.5), route=drivers.delayed, size=1, rounds=5),
    race("fastapi", "FastAPI request",
         F_OURS, F_OFFICIAL.by(2), F_ASYNCPG.by(2), wired(apps.fastapi_app, "no database", "none"),
         by=web.called, rounds=9),
    race("django", "Django request, ORM query",
         D_ORM[0], D_ORM[1], D_ORM[2].by(1.15), wired(apps.django_app, "no database", "none"),
         by=web.called, isolated=True, rounds=9),
    race("session", "SQLAlchemy session",
         ENGINE.using(session=True), STOCK_ENGINE.using(cypher=False, session=True).by(1.4),
         job=jobs.SQL_LOOKUP),
    race("vertices", "10,000 vertices, properties read",
         OURS, OFFICIAL.by(2),
         replace(LIBPQ.using(decodes=False), options={"job": jobs.UNREAD_VERTICES}),
         job=jobs.vertices(jobs.PEOPLE)),
    case("round-trips", "A read", drivers.round_trips,
         *BOTH, DIRECT, OFFICIAL, ASYNCPG, at_most={"round trips": 1}, rounds=1),
]

WIDE = [
    race("autocommit", "Autocommit, sync", OURS, OFFICIAL.by(3.5), GUARDED.by(2), **AUTOCOMMIT),
    race("autocommit-tasks", "Autocommit, 64 tasks",
         A_OURS, A_OFFICIAL.by(3.5), ASYNCPG.by(1.5), callers=64, **AUTOCOMMIT),
    wide("execute", "SQL by conn.execute()",
         *(entry.using(use=clients.by_execute) for entry in SYNC), job=jobs.SQL_LOOKUP),
    wide("cursor", "SQL by a cursor",
         *(entry.using(use=clients.by_cursor) for entry in SYNC), job=jobs.SQL_LOOKUP),
    wide("create", "Writes: CREATE", *SYNC, job=jobs.INSERTS),
    wide("update", "Writes: SET", *SYNC, job=jobs.UPDATES),
    wide("edges", "1,000 edges", OURS, OFFICIAL, job=jobs.EDGES),
    wide("paths", "1,000 paths", OURS, OFFICIAL, job=jobs.PATHS),
    wide("parameter", "A parameter of 10,000 maps", *SYNC, job=jobs.parameter(10_000)),
    wide("graphs", "Another of 100 graphs on each borrow",
         OURS, *(entry.using(use=clients.by_switching) for entry in (OFFICIAL, UNPREPARED)), LOCAL,
         job=jobs.OWNERS, prepare=jobs.load_tenants, size=1),
    wide("statements", "1,000 distinct statements", *SYNC, job=jobs.DISTINCT),
    race("rested", "A borrow after half a second of quiet",
         OURS, BARE.by(0.67), by=drivers.rested),
    wide("null", "Null pool, sync", *SYNC, keeps=False),
    wide("null-tasks", "Null pool, 8 tasks", A_OURS, A_OFFICIAL, keeps=False, callers=8),
    wide("starlette", "Starlette request", *asgi(apps.starlette_app), by=web.called),
    wide("django-ten", "Django request, ten ORM queries",
         D_OURS.using(orm=10), D_CHECKED.using(orm=10), by=web.called, isolated=True),
    race("django-cypher", "Django request, Cypher",
         D_OURS, D_LIMITED.by(2), D_CHECKED, by=web.called, isolated=True),
    race("django-atomic", "Django, ATOMIC_REQUESTS, 1 ms of delay",
         D_ORM[0].using(atomic=True), D_ORM[2].using(atomic=True).by(2),
         by=web.called, isolated=True, route=drivers.delayed, size=1, rounds=5),
    wide("sqlalchemy", "SQLAlchemy, engine.begin()",
         ENGINE, STOCK_ENGINE.using(cypher=False), job=jobs.SQL_LOOKUP),
    wide("pgbouncer", "PgBouncer, transaction mode",
         OURS, UNPREPARED, LOCAL, route=drivers.bounced),
    wide("uvloop", "uvloop, 1 task", *ASYNC, loop=uvloop.new_event_loop),
    race("uvloop-tasks", "uvloop, 64 tasks",
         A_OURS, A_OFFICIAL.by(4), ASYNCPG.by(2), loop=uvloop.new_event_loop, callers=64),
    race("uvicorn", "FastAPI on uvicorn, under wrk",
         F_OURS, F_OFFICIAL.by(2), F_ASYNCPG.by(1.6), by=web.served, server=web.UVICORN, rounds=3),
    race("gunicorn", "Django's ORM on gunicorn, under wrk",
         D_ORM[0], D_ORM[1], D_ORM[2].by(1.1), by=web.served, server=web.GUNICORN, rounds=3),
    race("gunicorn-cypher", "The same with Cypher",
         D_OURS, D_LIMITED, D_CHECKED.by(1.1), by=web.served, server=web.GUNICORN, rounds=3),
]


MIX: dict[str, Any] = {"by": drivers.workload, "kinds": list(network.QUERIES), "rounds": 3}
SWITCHING = OFFICIAL.using(use=clients.by_switching)
UNCACHED = Entry("asyncpg, uncached", clients.asyncpg_local_pool)
PLANNING = [
    replace(peer, options={"prepares": False})
    for peer in (UNPREPARED.using(use=clients.by_switching), LOCAL, UNCACHED)
]
"""The peers as they must be where the session does not keep one graph."""
WORKLOAD = [
    wide("mix", "The mix on the large graph", OURS, SWITCHING, GUARDED, ASYNCPG, **MIX),
    race("mix-tenants", "The mix on ten graphs in turn",
         OURS, *(peer.by(10) for peer in PLANNING), tenants=True, **MIX),
    wide("mix-pgbouncer", "The mix behind PgBouncer",
         OURS, *PLANNING, route=drivers.bounced, **MIX),
    *(wide(kind, title, OURS, SWITCHING, ASYNCPG, **MIX | {"kinds": [kind]}) for kind, title in {
        "lookup": "A lookup by key",
        "lookup-id": "A lookup by id()",
        "one-hop": "One hop",
        "one-hop-range": "One hop from a range of ten",
        "two-hops": "Two hops",
        "two-hops-id": "Two hops from id()",
        "three-hops": "Three hops, grouped",
        "shortest-path": "A shortest path",
        "upsert": "An upsert",
    }.items()),
]


def ours(name: str, client: Client, **options: Any) -> Entry:
    return Entry(f"ours, {name}", partial(client, **options), ours=True)


FEATURES = [
    race("tenants", "A scope, and settings=",
         replace(OURS, name="ours, neither"), ours("a scope", features.for_tenant, scoped=True),
         ours("2 settings", features.for_tenant, settings=2),
         ours("50 settings", features.for_tenant, settings=50), rounds=5),
    race("tracing", "Tracing",
         replace(OURS, name="ours, off"), ours("on_query", features.observed),
         ours("instrument()", features.observed, traced=True), rounds=5),
    wide("unseen", "Statements that were never seen", *SYNC, job=jobs.UNSEEN),
    wide("unseen-long", "The same, of 200 clauses", *SYNC, job=jobs.UNSEEN_LONG),
    race("session-on", "session_on(conn)",
         ours("on a borrow", features.session_on_borrow),
         STOCK_ENGINE.using(cypher=False, session=True),
         job=jobs.SQL_LOOKUP, rounds=5),
    wide("flask", "Flask request",
         wired(features.flask_app, "ours", "ours"),
         wired(features.flask_app, "official, by hand", "official"), by=web.called),
    race("listener", "A notification, until all have it",
         ours("1 subscriber", features.notified, subscribers=1),
         ours("1,000 subscribers", features.notified, subscribers=1000), rounds=5),
]

LINEAR: dict[str, Any] = {"size": 10_000, "at_most": {"times as long": 12}, "rounds": 5}
ALONE: dict[str, Any] = {"isolated": True, "rounds": 1}
GROWTH = [
    case("more-rows", "Ten times the rows", drivers.growth,
         OURS, cost=partial(drivers.cost_of, jobs.vertices), **LINEAR),
    case("more-parameter", "Ten times the parameter", drivers.growth,
         OURS, cost=partial(drivers.cost_of, jobs.parameter), **LINEAR),
    case("more-waiters", "Ten times the waiters", drivers.growth,
         A_OURS, cost=drivers.cost_of_waiters, **LINEAR),
    case("more-connections", "From 1 to 16 connections, at 138 ms each", drivers.growing,
         OURS, at_most={"s": 0.8}, rounds=1),
    case("more-vertices", "1.5 million vertices on an event loop", drivers.stalling,
         A_OURS, at_most={"ms stalled": 50}, **ALONE),
    case("memory", "Memory over 200,000 borrows", drivers.memory,
         OURS, at_most={"MB more": 1}, **ALONE),
    case("idle", "An idle pool", drivers.idle, *BOTH, at_most={"% of a core": 0.1}, **ALONE),
]

KEEPS_UP: dict[str, Any] = {"at_least": {"% of peak": 80}, **ALONE}
OVERLOAD = [
    case("overload-deadline", "Ten times the load, 1 s deadline", drivers.overload,
         *ASYNC, **KEEPS_UP),
    case("overload-queue", "The same with max_waiting=16", drivers.overload,
         A_OURS, A_OFFICIAL, max_waiting=16, **KEEPS_UP),
]

RECOVERING = (*BOTH, OFFICIAL, STOCK_ENGINE, ASYNCPG)
RESUMES: dict[str, Any] = {"at_most": {"ms to resume": 250, "borrows failed": 0}, "rounds": 1}
RECOVERY = [
    case("restart", "First borrow after a restart, 16 idle",
         partial(drivers.under, drivers.restart), *RECOVERING, at_most={"ms": 250}, rounds=3),
    case("outage", "A 5 s outage", partial(drivers.under, drivers.outage),
         *RECOVERING, seconds=5, **RESUMES),
    case("blip", "A 0.3 s outage", partial(drivers.under, drivers.outage),
         *BOTH, OFFICIAL, seconds=0.3, **RESUMES),
    case("silence", "A silent network, 1 s deadline", partial(drivers.under, drivers.silence),
         *RECOVERING, at_most={"ms late": 100}, rounds=3),
]
# fmt: on

GROUPS = {
    "headline": HEADLINE,
    "workload": WORKLOAD,
    "wide": WIDE,
    "features": FEATURES,
    "growth": GROWTH,
    "overload": OVERLOAD,
    "recovery": RECOVERY,
}
