"""The same lookup with one of our optional features on."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, nullcontext
from typing import Any

import agensgraph
from flask import Flask
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.trace import TracerProvider

import agensgraph_pool
import agensgraph_sqlalchemy
from agensgraph_pool import Deadline, metrics

from .apps import as_body
from .clients import Ask, AsyncAsk, Setup, by_query, by_session
from .jobs import FIND, GRAPH, Call, Rows, person


@contextmanager
def _open_pool(setup: Setup) -> Iterator[Any]:
    with setup.pool(agensgraph_pool, "", graph=GRAPH) as pool:
        pool.wait()
        yield pool


@contextmanager
def for_tenant(setup: Setup, scoped: bool = False, settings: int = 0) -> Iterator[Ask]:
    def ask(call: Call) -> Rows:
        with (
            pool.scope(setup.budget, GRAPH) if scoped else nullcontext(),
            pool.connection(
                None, None if scoped else Deadline(setup.budget), settings=given
            ) as conn,
        ):
            return by_query(conn, call)

    given = {f"app.setting_{number}": "north" for number in range(settings)} or None
    with _open_pool(setup) as pool:
        yield ask


@contextmanager
def observed(setup: Setup, traced: bool = False) -> Iterator[Ask]:
    """The spans are recorded by OpenTelemetry's SDK, and exported nowhere."""

    def ask(call: Call) -> Rows:
        with pool.connection(deadline=Deadline(setup.budget)) as conn:
            return by_query(conn, call)

    with _open_pool(setup) as pool:
        if traced:
            metrics.instrument(pool, MeterProvider(), TracerProvider())
        else:
            pool.on_query = id
        yield ask


@contextmanager
def session_on_borrow(setup: Setup) -> Iterator[Ask]:
    def ask(call: Call) -> Rows:
        with pool.connection(deadline=Deadline(setup.budget)) as conn:
            return by_session(agensgraph_sqlalchemy.session_on(conn), call)

    with _open_pool(setup) as pool:
        yield ask


def flask_app(wiring: str, setup: Setup) -> Flask:
    def ours(number: int) -> Any:
        return as_body(agensgraph_flask.get_conn().execute_query(FIND, (number,)).records[0])

    def by_hand(number: int) -> Any:
        with pool.connection(deadline=agensgraph.Deadline(setup.budget)) as conn:
            return as_body(conn.execute_query(FIND, (number,)).records[0])

    app: Any = Flask(__name__)
    app.json.sort_keys = False
    pool = setup.pool(agensgraph_pool if wiring == "ours" else agensgraph, "", graph=GRAPH)
    pool.open(wait=True)
    if wiring == "ours":
        import agensgraph_flask  # Only this case needs it, so the others run without it.

        agensgraph_flask.init_app(app, pool, deadline=setup.budget)
        app.json.sort_keys = False
    app.get("/people/<int:number>")(ours if wiring == "ours" else by_hand)
    return app


@asynccontextmanager
async def notified(setup: Setup, subscribers: int) -> AsyncIterator[AsyncAsk]:
    async def ask(call: Call) -> Rows:
        await pool.execute_query("SELECT pg_notify(%s, %s)", [channel, str(call.params[0])])
        heard = await asyncio.gather(*map(anext, feeds))
        return [person(int(payload)) for payload in {item.payload for item in heard}]

    channel = f"feed_{subscribers}"
    async with setup.pool(agensgraph_pool, "Async") as pool, AsyncExitStack() as stack:
        listening = [pool.listen(channel) for _ in range(subscribers)]
        feeds = [aiter(await stack.enter_async_context(each)) for each in listening]
        yield ask
