"""The tenants' data: a graph each on AgensGraph, and a schema each on plain PostgreSQL."""

from typing import NamedTuple

import psycopg

from .ledger import Stored

TENANTS = range(3)
# The first is raised together with an entry, and the second by a statement that does nothing else.
COUNTERS = WITNESSED, BARE = 0, 1
ROLE = "intruder"


class Statements(NamedTuple):
    add: str
    increment: str
    increment_and_add: str
    counters: str
    entries: str


CYPHER = Statements(
    add="CREATE (:entry {k: %s, tenant: %s})",
    increment="MATCH (c:counter) WHERE c.k = %s SET c.n = c.n + 1",
    increment_and_add="MATCH (c:counter) WHERE c.k = %s SET c.n = c.n + 1 "
    "CREATE (:entry {k: %s, tenant: %s})",
    counters="MATCH (c:counter) RETURN c.k, c.n, c.tenant",
    entries="MATCH (e:entry) RETURN e.k, e.tenant",
)


def _sql(prefix):
    add = f"INSERT INTO {prefix}entry VALUES (%s, %s)"
    increment = f"UPDATE {prefix}counter SET n = n + 1 WHERE k = %s"
    return Statements(
        add=add,
        increment=increment,
        increment_and_add=f"WITH raised AS ({increment}) {add}",
        counters=f"SELECT k, n, tenant FROM {prefix}counter",
        entries=f"SELECT k, tenant FROM {prefix}entry",
    )


class Tenant:
    """`entered` is the same text for all tenants, so that a plan or path left behind would show.

    It needs the tenant's graph, or its `enter` statement. `alone` needs no statement before it.
    """

    def __init__(self, number, has_cypher):
        self.number = number
        self.name = f"tenant_{number}"
        self.graph = self.name if has_cypher else None
        self.enter = f"SET {'graph' if has_cypher else 'search'}_path = {self.name}"
        self.entered = CYPHER if has_cypher else _sql("")
        self.alone = CYPHER if has_cypher else _sql(f"{self.name}.")

    def create(self, conn):
        conn.execute(f"CREATE {'GRAPH' if self.graph else 'SCHEMA'} {self.name}")
        conn.execute(self.enter)
        if self.graph:
            conn.execute("CREATE VLABEL entry; CREATE VLABEL counter")
            add_counter = "CREATE (:counter {k: %s, n: 0, tenant: %s})"
        else:
            conn.execute("CREATE TABLE entry (k int, tenant int)")
            conn.execute("CREATE TABLE counter (k int, n int, tenant int)")
            add_counter = "INSERT INTO counter VALUES (%s, 0, %s)"
        for counter in COUNTERS:
            conn.execute(add_counter, (counter, self.number), prepare=False)

    def read(self, dsn):
        """Without the pool, which is what is on trial."""
        with psycopg.connect(dsn) as conn:
            conn.execute(self.enter)
            counters = {k: n for k, n, _ in conn.execute(self.entered.counters)}
            return Stored(conn.execute(self.entered.entries).fetchall(), counters)


def create_tenants(dsn, has_cypher):
    tenants = [Tenant(number, has_cypher) for number in TENANTS]
    with psycopg.connect(dsn, autocommit=True) as conn:
        for tenant in tenants:
            tenant.create(conn)
    return tenants
