import asyncio
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import text

from agensgraph_pool import AsyncConnectionPool, ConnectionPool, Deadline, errors
from agensgraph_pool.instrumentor import PoolInstrumentor
from agensgraph_pool.metrics import instrument, uninstrument
from agensgraph_sqlalchemy import create_async_engine, create_engine
from tests.driving import KEEPING, PROGRAMS, Pools, ask

SECRET = "hunter2"
SELECT = "SELECT %s::text, pg_sleep(0.03)"
INSERT = "INSERT INTO t SELECT %s::text FROM pg_sleep(0.03)"
COMPOSED = sql.SQL("SELECT {} AS {}, pg_sleep(0.03)").format(SECRET, sql.Identifier("x"))
MASKED = 'SELECT ? AS "x", pg_sleep(?)'
WAIT = "wait for a connection"


class Traces:
    def __init__(self):
        self.exporter, self.provider = InMemorySpanExporter(), TracerProvider()
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def watch(self, pool):
        instrument(getattr(pool, "target", pool), tracer_provider=self.provider)
        return pool

    def named(self, name):
        return [span for span in self.exporter.get_finished_spans() if span.name == name]

    def statements(self):
        spans = self.exporter.get_finished_spans()
        assert SECRET not in "".join(span.to_json() for span in spans)
        return [span for span in spans if span.kind is SpanKind.CLIENT]

    def texts(self):
        return [span.attributes["db.query.text"] for span in self.statements()]


def seconds(span):
    return (span.end_time - span.start_time) / 1e9


@pytest.fixture
def traces():
    return Traces()


@pytest.fixture(params=KEEPING)
def pool(request, dsn, graph, traces):
    ask(dsn, "CREATE TABLE t (s text UNIQUE)")
    pools = Pools(request.param)
    yield traces.watch(pools.open(dsn, graph=graph, name="films"))
    pools.close()


def copy(conn):
    with conn.cursor().copy("COPY (SELECT %s, pg_sleep(0.03)) TO STDOUT", [SECRET]) as rows:
        list(rows)


def pipeline(conn):
    with conn.pipeline():
        conn.execute(SELECT, [SECRET])
        conn.execute(INSERT, [SECRET])


def named(conn):
    conn.cursor("c").execute(SELECT, [SECRET])


def client_side(conn):
    conn.cursor_factory = (
        psycopg.AsyncClientCursor if hasattr(conn, "loop") else psycopg.ClientCursor
    )
    conn.execute(SELECT, [SECRET])


WAYS = [
    (lambda conn: conn.execute_query(SELECT, [SECRET]), [SELECT]),
    (lambda conn: conn.execute_query(COMPOSED), [MASKED]),
    (lambda conn: conn.execute_query(COMPOSED + sql.SQL("; SELECT 2")), [MASKED + "; SELECT ?"]),
    (lambda conn: conn.execute(SELECT.encode(), [SECRET]), [SELECT]),
    (lambda conn: conn.execute(COMPOSED), [MASKED]),
    (lambda conn: conn.cursor().executemany(INSERT, [[SECRET + "a"], [SECRET + "b"]]), [INSERT]),
    (lambda conn: list(conn.cursor().stream(SELECT, [SECRET])), [SELECT]),
    (lambda conn: list(conn.stream(COMPOSED)), [MASKED, f"FETCH ? FROM ({MASKED})"]),
    (copy, ["COPY (SELECT %s, pg_sleep(0.03)) TO STDOUT"]),
    (pipeline, [SELECT, INSERT]),
    (named, [f'DECLARE "c" CURSOR FOR {SELECT}']),
    (client_side, [SELECT]),
]


def test_each_way_in_gives_a_child_span_with_the_text_as_written(pool, traces):
    for way, texts in WAYS:
        traces.exporter.clear()
        with traces.span("request") as parent, pool.connection() as conn:
            way(conn)
        spans = traces.statements()
        assert traces.texts() == [text.replace("0.03", "?") for text in texts]
        assert {span.parent.span_id for span in spans} == {parent.context.span_id}
        assert all(parent.start_time < span.start_time for span in spans)
        assert way is named or seconds(spans[-1]) >= 0.03, texts


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        ("CREATE ROLE ada PASSWORD 'hunter2'", "CREATE ROLE ada PASSWORD ?"),
        ("SELECT E'it\\'s hunter2', 'it''s hunter2', t1.c2", "SELECT ?, ?, t1.c2"),
        ("DO $body$ 'hunter2' $$ $body$; SELECT $1, %(a1)s", "DO ?; SELECT $1, %(a1)s"),
        ("CREATE (:é {pin: 1234, at: [-.5, 1e3, 0xFF]})", "CREATE (:é {pin: ?, at: [-?, ?, ?]})"),
        ("SELECT 'a\\' hunter2', 1", "SELECT ?"),
        ("SELECT 'never closed hunter2", "SELECT ?"),
        (f"SELECT '{SECRET * 5000}', 1", "SELECT ?"),
    ],
    ids=range(7),
)
def test_a_span_has_no_literal(dsn, traces, query, shown):
    with traces.watch(ConnectionPool(dsn, min_size=1)) as pool, pool.connection() as conn:
        with suppress(psycopg.Error):
            conn.execute(query)
        conn.rollback()
    assert traces.texts() == [shown]


def test_a_span_follows_the_conventions(pool, traces, dsn, graph):
    pool.execute_query(query := "/* a */ -- b\n (select 1)")
    ((span,), address) = traces.statements(), conninfo_to_dict(dsn)
    assert (span.name, span.status.status_code) == ("SELECT", StatusCode.UNSET)
    assert dict(span.attributes) == {
        "db.system.name": "postgresql",
        "db.namespace": address["dbname"],
        "db.query.text": query.replace("1", "?"),
        "db.query.summary": "SELECT",
        "db.client.connection.pool.name": "films",
        "server.address": address["host"],
        "server.port": int(address["port"]),
    } | ({"agensgraph.graph": graph} if graph else {})


@pytest.mark.cypher
def test_cypher_is_shown_before_its_rewriting_and_with_its_graph(pool, traces, dsn):
    ask(dsn, "CREATE GRAPH north")
    pool.execute_query(query := "MATCH (n) SET n.name = %s", [SECRET], graph="north")
    assert traces.texts() == [query]
    assert traces.statements()[0].attributes["agensgraph.graph"] == "north"


def test_a_failure_shows_its_code_and_not_its_message(pool, traces):
    with pytest.raises(psycopg.DataError, match=SECRET):
        pool.execute_query("SELECT %s::text::int", [SECRET])
    with pytest.raises(psycopg.IntegrityError), pool.connection() as conn:
        conn.cursor().executemany(INSERT, [[SECRET], [SECRET]])
    with pytest.raises(errors.DeadlineExceeded):
        pool.execute_query("SELECT pg_sleep(5)", deadline=Deadline(0.3))
    spans = traces.statements()
    assert [span.attributes["error.type"] for span in spans[:2]] == ["22P02", "23505"]
    assert [span.status.status_code for span in spans] == [StatusCode.ERROR] * 3


def test_waiting_for_a_connection_shows_and_so_does_giving_up(pool, traces):
    held = pool.getconn()
    traces.exporter.clear()
    with traces.span("request") as parent:
        with pytest.raises(errors.PoolTimeout):
            pool.getconn(timeout=0.05)
        threading.Timer(0.3, pool.putconn, [held]).start()
        pool.execute_query("SELECT 1")
    failed, served = traces.named(WAIT)
    assert (failed.status.is_ok, served.status.is_ok) == (False, True)
    assert seconds(served) > 0.05 and served.parent.span_id == parent.context.span_id


def test_on_query_and_the_spans_leave_each_other_alone(pool, traces):
    early, late = [], []
    pool.on_query = early.append
    traces.watch(pool).execute_query("SELECT 1")
    pool.on_query = late.append
    pool.execute_query("SELECT 2")
    uninstrument(getattr(pool, "target", pool))
    pool.execute_query("SELECT 3")
    assert traces.texts() == ["SELECT ?"] * 2
    assert [event.query for event in early + late] == ["SELECT 1", "SELECT 2", "SELECT 3"]


@pytest.mark.parametrize(
    ("callback", "logged"),
    [
        (lambda event: 1 / 0, "on_query raised ZeroDivisionError"),
        (lambda event: {}[str(event.error)], "on_query raised KeyError"),
        (asyncio.Queue().put, "on_query is not awaited"),
    ],
)
def test_a_broken_on_query_is_logged_and_fails_no_statement(pool, callback, logged, caplog):
    pool.on_query = callback
    assert pool.execute_query("SELECT 1").records == [(1,)]
    with pytest.raises(psycopg.DataError):
        pool.execute_query("SELECT %s::text::int", [SECRET])
    assert sum(logged in line for line in caplog.messages) == 2 and SECRET not in caplog.text


def test_a_slow_statement_is_logged_with_its_route(dsn, caplog):
    with ConnectionPool(dsn, min_size=1, name="films", slow_query="0.3") as pool:
        with pool.connection(holder="GET /films") as conn:
            conn.execute("SELECT 1")
            conn.execute("SELECT %s::text,\npg_sleep(0.3)", [SECRET])
    (record,) = caplog.records
    assert record.levelno == logging.WARNING
    assert record.message.startswith("pool 'films': a statement of GET /films took ")
    assert record.message.endswith(r" s: 'SELECT %s::text,\npg_sleep(?)'")


def test_sqlalchemy_sync_and_async(dsn, traces):
    query = text("SELECT CAST(:s AS text)").bindparams(s=SECRET)

    async def main():
        async with traces.watch(AsyncConnectionPool(dsn, min_size=1)) as pool:
            async with create_async_engine(pool).connect() as conn:
                with traces.span("request"):
                    await conn.execute(query)

    with traces.watch(ConnectionPool(dsn, min_size=1)) as pool:
        with create_engine(pool).connect() as conn, traces.span("request"):
            conn.execute(query)
    asyncio.run(main())
    ours = [it for it in traces.statements() if "CAST(%(s)s" in it.attributes["db.query.text"]]
    requests = traces.named("request")
    assert [it.parent.span_id for it in ours] == [it.context.span_id for it in requests]


def test_the_instrumentor_takes_each_new_pool_until_it_is_undone(dsn, traces):
    PoolInstrumentor().instrument(tracer_provider=traces.provider)
    try:
        pool = ConnectionPool(dsn, min_size=1, open=True)
        pool.execute_query("SELECT 1")
    finally:
        PoolInstrumentor().uninstrument()
    with pool, ConnectionPool(dsn, min_size=1) as later:
        pool.execute_query("SELECT 2")
        later.execute_query("SELECT 3")
    assert traces.texts() == ["SELECT ?"]


def test_opentelemetry_instrument_traces_djangos_orm_with_no_code(dsn):
    ask(dsn, "CREATE TABLE ticket (id serial PRIMARY KEY, code text)")
    launcher = Path(sys.executable).with_name("opentelemetry-instrument")
    done = subprocess.run(
        [launcher, sys.executable, PROGRAMS / "traced_django.py"],
        env=os.environ | {"DSN": dsn},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and SECRET not in done.stdout, done.stdout + done.stderr
    *spans, request = map(json.loads, done.stdout.splitlines())
    ours = [it for it in spans if '"ticket"' in it["attributes"].get("db.query.text", "")]
    assert [it["name"] for it in ours] == ["INSERT", "INSERT", "DECLARE", "UPDATE"]
    assert {it["parent_id"] for it in ours} == {request["context"]["span_id"]}
