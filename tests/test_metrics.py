import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.semconv._incubating.attributes import db_attributes
from opentelemetry.semconv._incubating.metrics import db_metrics
from prometheus_client import start_http_server
from prometheus_client.parser import text_string_to_metric_families

from agensgraph_pool import ConnectionPool, NullConnectionPool, errors
from agensgraph_pool.metrics import instrument, uninstrument
from tests.driving import ALL, PROGRAMS, Pools, eventually

NAME = db_attributes.DB_CLIENT_CONNECTION_POOL_NAME
COUNT = db_metrics.DB_CLIENT_CONNECTION_COUNT
LIMIT = "db.client.connection.limit"


class Collector:
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def metrics(self):
        data = self.reader.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        return {metric.name: metric for scope in scopes for metric in scope.metrics}

    def points(self, name):
        metric = self.metrics().get(name)
        points = metric.data.data_points if metric else []
        return {" ".join(point.attributes.values()): point for point in points}

    def values(self, name):
        return {key: point.value for key, point in self.points(name).items()}


@pytest.fixture
def collector():
    return Collector()


def test_names_kinds_and_units_are_those_of_the_conventions(collector, dsn):
    pool = ConnectionPool(dsn)
    instrument(pool, collector.provider)
    with pool:
        pool.execute_query("SELECT 1")
        ours = {k: v for k, v in collector.metrics().items() if k.startswith("db.")}
    assert len(ours) == 9
    conventions = Collector()
    meter = conventions.provider.get_meter("conventions")
    if not hasattr(db_metrics, "DB_CLIENT_CONNECTION_LIMIT"):
        del ours["db.client.connection.limit"]  # Older conventions call it max.
    for name in ours:
        made = getattr(db_metrics, "create_" + name.replace(".", "_"))(meter)
        (getattr(made, "add", None) or made.record)(1)
    for name, theirs in conventions.metrics().items():
        assert (ours[name].unit, type(ours[name].data)) == (theirs.unit, type(theirs.data))
        assert getattr(ours[name].data, "is_monotonic", 0) == getattr(
            theirs.data, "is_monotonic", 0
        )
        assert ours[name].data.data_points[0].attributes[NAME] == pool.name
    assert db_attributes.DB_CLIENT_CONNECTION_STATE in ours[COUNT].data.data_points[0].attributes


@pytest.mark.parametrize("class_name", ALL)
def test_each_borrow_is_timed_once(collector, dsn, class_name):
    pools = Pools(class_name)
    try:
        pool = pools.make(dsn, name="films", min_size=1, max_size=1)
        for _ in range(2):
            instrument(getattr(pool, "target", pool), collector.provider)
        pool.open(wait=True)
        for _ in range(3):
            pool.execute_query("SELECT pg_sleep(0.02)")
        create, wait, use = (
            collector.points(f"db.client.connection.{kind}_time")["films"]
            for kind in ("create", "wait", "use")
        )
        assert (wait.count, use.count) == (3, 3)
        assert use.min >= 0.02 and create.count >= 1
    finally:
        pools.close()


def test_a_busy_pool_shows_its_waiters_and_timeouts(collector, dsn):
    with ConnectionPool(dsn, name="p", min_size=1, max_size=1) as pool, ThreadPoolExecutor() as run:
        instrument(pool, collector.provider)
        with pool.connection():
            with pytest.raises(errors.PoolTimeout):
                pool.getconn(timeout=0.01)
            waiter = run.submit(pool.execute_query, "SELECT 1")
            pending = db_metrics.DB_CLIENT_CONNECTION_PENDING_REQUESTS
            eventually(lambda: collector.values(pending) == {"p": 1})
            assert collector.values(COUNT) == {"p idle": 0, "p used": 1}
        waiter.result()
        pool.pop_stats()
        assert collector.values(db_metrics.DB_CLIENT_CONNECTION_TIMEOUTS) == {"p": 1}
        eventually(lambda: collector.values(COUNT) == {"p idle": 1, "p used": 0})


def test_an_outage_shows_as_errors_and_one_generation_but_not_as_use(collector, own_server):
    with ConnectionPool(own_server.dsn, name="p", min_size=2) as pool:
        instrument(pool, collector.provider)
        pool.wait()
        own_server.stop()
        with pytest.raises(errors.PoolTimeout):
            pool.getconn(timeout=1)
        assert collector.values(COUNT)["p used"] == 0
        own_server.start()
        pool.execute_query("SELECT 1")
        assert collector.values("agensgraph_pool.generations") == {"p": 1}
        assert collector.values("agensgraph_pool.connection.errors")["p"] > 0
        assert collector.values("agensgraph_pool.connection.discards")["p lost"] > 0


def test_pools_are_told_apart_by_name_and_summed_under_one(collector, dsn):
    sizes = [("read", 2), ("write", 3), ("write", 4)]
    pools = [ConnectionPool(dsn, name=name, min_size=0, max_size=size) for name, size in sizes]
    pools.append(NullConnectionPool(dsn, name="unlimited", max_size=0))
    for pool in pools:
        pool.open()
        instrument(pool, collector.provider)
    assert collector.values(LIMIT) == {"read": 2, "write": 7}
    uninstrument(pools[0])
    pools[1].close()
    assert (collector.values(LIMIT), pools[0].on_timing) == ({"write": 4}, None)
    for pool in pools:
        pool.close()


def test_a_pool_is_not_kept_alive_by_its_metrics(collector):
    pool = ConnectionPool()
    instrument(pool, collector.provider)
    gone, pool = weakref.ref(pool), None
    gc.collect()
    assert gone() is None


def test_the_global_provider_may_be_set_between_two_pools(dsn):
    done = subprocess.run(
        [sys.executable, PROGRAMS / "late_provider.py", dsn], capture_output=True, text=True
    )
    assert done.stdout.count('"early"') == done.stdout.count('"late"') > 0, done.stderr


def test_prometheus_scrapes_the_pool(dsn):
    provider = MeterProvider([PrometheusMetricReader()])
    server, _ = start_http_server(0, "127.0.0.1")
    try:
        with ConnectionPool(dsn, name='a "pool"\n', max_size=9) as pool:
            instrument(pool, provider)
            pool.execute_query("SELECT 1")
            page = httpx.get(f"http://127.0.0.1:{server.server_port}/", trust_env=False).text
    finally:
        server.shutdown()
        server.server_close()
        provider.shutdown()
    scraped = {
        sample.name: sample.value
        for family in text_string_to_metric_families(page)
        for sample in family.samples
        if sample.labels.get("db_client_connection_pool_name") == pool.name
    }
    assert scraped["db_client_connection_limit"] == 9
    assert scraped["db_client_connection_use_time_seconds_count"] == 1
    assert scraped["db_client_connection_timeouts_total"] == 0


def test_each_statement_is_timed_by_its_first_word_and_its_error(collector, dsn):
    with ConnectionPool(dsn, min_size=1) as pool:
        instrument(pool, collector.provider)
        for number in range(3):
            pool.execute_query(f"SELECT {number}, pg_sleep(0.01)")
        with pytest.raises(psycopg.DataError):
            pool.execute_query("SELECT 1 / 0")
    points = collector.metrics()[db_metrics.DB_CLIENT_OPERATION_DURATION].data.data_points
    by_error = {point.attributes.get("error.type"): point for point in points}
    assert {error: point.count for error, point in by_error.items()} == {None: 3, "22012": 1}
    assert by_error[None].sum >= 0.03
    assert {point.attributes["db.query.summary"] for point in points} == {"SELECT"}
