"""Each tenant's answers while plans are kept, functions are created and tables are analysed.

It has a database of its own, since a function of the other tenants' makes the pool discard plans.
"""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from random import Random
from threading import Event

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from agensgraph_pool import ConnectionPool, Deadline
from tests.driving import ask

from .ledger import Fault

ZONES = ["UTC", "Etc/GMT-1", "Etc/GMT-2"]
HOURS_EAST = "24 - extract(epoch FROM '1970-01-02'::timestamptz)::int / 3600"
SETTING = "current_setting('app.tenant')::int"
FUNCTION = "CREATE OR REPLACE FUNCTION {}() RETURNS int {} LANGUAGE plpgsql AS $$ {} $$"
HARMLESS = (
    f"CREATE OR REPLACE FUNCTION whose() RETURNS int STABLE LANGUAGE sql AS $$ SELECT {SETTING} $$"
)
# Any plan of these that is kept for another tenant gives the wrong number.
HOLDING = [
    FUNCTION.format("whose", "IMMUTABLE", f"BEGIN RETURN {SETTING}; END"),
    FUNCTION.format("whose", "STABLE", f"BEGIN RETURN {HOURS_EAST}; END"),
]
IN_CYPHER = FUNCTION.format(
    "whose", "", "DECLARE n jsonb; BEGIN MATCH (v:v) RETURN v.tenant INTO n; RETURN n; END"
)
# Its value is worked out when a statement is planned, so it tells one plan from another.
PLANNED = "CREATE FUNCTION planned() RETURNS float8 IMMUTABLE LANGUAGE internal AS 'drandom'"


class KeptPlans:
    def __init__(self, scenario, ledger, seed):
        self.scenario, self.ledger, self.seed = scenario, ledger, seed
        self.has_cypher, self.stopped = scenario.server.has_cypher, Event()
        self.database = conninfo_to_dict(scenario.server.create_database())["dbname"]
        self.plans = Counter()
        self.ask(f"{HARMLESS}; {PLANNED}")
        for n in range(len(ZONES)) if self.has_cypher else ():
            self.ask(f"CREATE GRAPH g{n}; SET graph_path = g{n}; CREATE (:v {{tenant: {n}}})")

    @property
    def reused(self):
        """How many answers came from a plan that an earlier borrow had made."""
        return self.plans.total() - len(self.plans)

    def ask(self, statement):
        ask(make_conninfo(self.scenario.dsn, dbname=self.database), statement)

    @contextmanager
    def running(self):
        dsn = make_conninfo(self.scenario.pool_dsn, dbname=self.database)
        pool = ConnectionPool(dsn, min_size=2, max_size=2, pooler=self.scenario.pooler)
        with pool, ThreadPoolExecutor(3) as threads:
            lives = [threads.submit(self._read, pool, Random(f"{self.seed} {n}")) for n in "ab"]
            lives.append(threads.submit(self._meddle, Random(self.seed)))
            try:
                yield
            finally:
                self.stopped.set()
        for life in lives:
            life.result()
        if not self.plans:
            self.ledger.violate(Fault.STARVED, "the tenants with kept plans got no answer")

    def _meddle(self, random):
        holding = HOLDING + [IN_CYPHER] * 2 * self.has_cypher
        while not self.stopped.is_set():
            for statement in (HARMLESS, "ANALYZE g0.v" * self.has_cypher, random.choice(holding)):
                with suppress(psycopg.OperationalError):
                    self.ask(statement or "ANALYZE pg_am")
                self.stopped.wait(random.uniform(0.05, 0.4))

    def _read(self, pool, random):
        rows = "(MATCH (v:v) RETURN v.tenant)" if self.has_cypher else f"(SELECT {SETTING})"
        query = f"SELECT *, whose(), {HOURS_EAST}, planned() FROM {rows} AS t"
        while not self.stopped.is_set():
            tenant, deadline, error = random.randrange(len(ZONES)), Deadline(2), None
            graph = f"g{tenant}" if self.has_cypher else None
            settings = {"app.tenant": tenant, "timezone": ZONES[tenant]}
            try:
                with pool.connection(deadline=deadline, graph=graph, settings=settings) as conn:
                    *seen, plan = random.choice([_by_query, _by_executemany])(conn, query)
                self.ledger.saw(tenant, seen, "a kept plan")
                self.plans[plan] += 1
            except psycopg.Error as failure:
                error = failure
            self.ledger.ended("a kept plan", deadline, error)
            time.sleep(0.005)


def _by_query(conn, query):
    return conn.execute_query(query).records[0]


def _by_executemany(conn, query):
    cursor = conn.cursor()
    cursor.executemany(query, [()], returning=True)
    return cursor.fetchone()
