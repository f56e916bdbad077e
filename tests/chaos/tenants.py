"""The tenants' data: a graph each on AgensGraph, and a schema each on plain PostgreSQL.

They also share tables under row security. The pools log in as a superuser, so a statement that has
lost its role sees every tenant's rows.
"""

from typing import NamedTuple

import psycopg

from .ledger import Stored

TENANTS = range(3)
# The first is raised together with an entry, and the second by a statement that does nothing else.
COUNTERS = WITNESSED, BARE = 0, 1
ROLE = "intruder"

# A note is stamped with the role and the setting that it was written under.
SHARED = """
CREATE TABLE member (tenant int);
ALTER TABLE member ENABLE ROW LEVEL SECURITY;
CREATE POLICY own ON member USING (tenant::text = current_setting('app.tenant', true));
CREATE TABLE note (
    k int, tenant int,
    stamp text DEFAULT concat(current_user, ' ', current_setting('app.tenant', true)));
CREATE TABLE seat (n int UNIQUE DEFERRABLE INITIALLY DEFERRED);
GRANT ALL ON member, note, seat TO PUBLIC;
CREATE FUNCTION sign_in(tenant int, is_local bool) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM set_config('{path}', 'tenant_' || tenant, is_local);
    PERFORM set_config('app.tenant', tenant::text, is_local);
    PERFORM set_config('role', current_database() || '_staff_' || tenant, is_local);
END $$;
CREATE FUNCTION conflict() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    RAISE serialization_failure;
END $$"""
WHO_AM_I = "SELECT tenant, current_user::text FROM public.member"
ADD_NOTE = "INSERT INTO public.note (k, tenant) VALUES (%s, %s)"
SIGN_IN = "SELECT public.sign_in(%s::int, %s::bool)"
FAIL_AT_COMMIT = "INSERT INTO public.seat VALUES (pg_backend_pid()), (pg_backend_pid())"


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


def _path(has_cypher):
    return "graph_path" if has_cypher else "search_path"


class Tenant:
    """`entered` is the same text for all tenants, so that a plan or path left behind would show.

    It needs the tenant's graph, or its `enter` statement. `alone` needs no statement before it.
    """

    def __init__(self, number, has_cypher, database):
        self.number = number
        self.name = f"tenant_{number}"
        self.graph = self.name if has_cypher else None
        self.role = f"{database}_staff_{number}"  # All of a server's databases share its roles.
        self.settings = {"role": self.role, "app.tenant": number}
        if not has_cypher:
            self.settings["search_path"] = self.name
        self.enter = f"SET {_path(has_cypher)} = {self.name}"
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
        conn.execute("INSERT INTO public.member VALUES (%s)", (self.number,))
        conn.execute(f"CREATE ROLE {self.role}")
        # To all, so that the server does not stop a write that has gone astray.
        for objects in ("SCHEMA", "ALL TABLES IN SCHEMA", "ALL SEQUENCES IN SCHEMA"):
            conn.execute(f"GRANT ALL ON {objects} {self.name} TO PUBLIC")

    def read(self, dsn):
        """Without the pool, which is what is on trial."""
        with psycopg.connect(dsn) as conn:
            conn.execute(self.enter)
            counters = {k: n for k, n, _ in conn.execute(self.entered.counters)}
            entries = conn.execute(self.entered.entries).fetchall()
            return Stored(entries + self._notes(conn), counters)

    def _notes(self, conn):
        """As entries. One with a wrong stamp has that for its owner."""
        notes = conn.execute("SELECT k, stamp FROM public.note WHERE tenant = %s", (self.number,))
        owners = {f"{self.role} {self.number}": self.number}
        return [(key, owners.get(stamp, stamp)) for key, stamp in notes]


def create_tenants(dsn, has_cypher):
    with psycopg.connect(dsn, autocommit=True) as conn:
        tenants = [Tenant(number, has_cypher, conn.info.dbname) for number in TENANTS]
        conn.execute(SHARED.format(path=_path(has_cypher)))
        for tenant in tenants:
            tenant.create(conn)
    return tenants
