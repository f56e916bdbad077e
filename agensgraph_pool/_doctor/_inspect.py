"""Reads the server. Each statement stands alone, so any pooler mode and any role will do."""

import os
from typing import Any

import psycopg
from psycopg.rows import class_row, dict_row

from ._connect import connect
from ._model import Facts, Holder, Plan
from ._pgbouncer import inspect_pooler

_SERVER = """
SELECT pg_backend_pid() AS pid,
       current_setting('server_version') AS postgresql,
       current_setting('agversion', true) AS agensgraph,
       pg_is_in_recovery() AS standby,
       current_setting('max_connections')::int AS max_connections,
       current_setting('superuser_reserved_connections')::int
           + coalesce(current_setting('reserved_connections', true)::int, 0) AS reserved,
       coalesce((SELECT setting::float8 / 1000 FROM pg_settings
                 WHERE name = 'idle_session_timeout'), 0) AS idle_session_timeout,
       coalesce(host(inet_server_addr()) IN ('127.0.0.1', '::1'), true) AS on_loopback
"""

# Another role's backend_type is hidden, but only clients have both a role and a database.
_HOLDERS = """
SELECT usename AS role, datname AS database, application_name AS application, state,
       count(*) AS connections
FROM pg_stat_activity
WHERE pid <> pg_backend_pid() AND usename IS NOT NULL AND datname IS NOT NULL
  AND coalesce(backend_type, 'client backend') = 'client backend'
GROUP BY 1, 2, 3, 4
ORDER BY 5 DESC, 1, 2, 3, 4
"""
_GRAPHS = "SELECT graphname FROM ag_graph ORDER BY 1"

# To plan a join of two edges, the server compares each common value of one with each of the other.
_SLOW_LABELS = """
SELECT DISTINCT format('%I.%I', schemaname, tablename)
FROM pg_stats JOIN ag_graph ON graphname = schemaname
WHERE attname IN ('start', 'end') AND cardinality(most_common_freqs) > 1000
ORDER BY 1
"""


def inspect(dsn: str, plan: Plan) -> Facts:
    with connect(dsn) as conn:
        return _read(conn, dsn, plan)


def _read(conn: psycopg.Connection[Any], dsn: str, plan: Plan) -> Facts:
    (server,) = conn.cursor(row_factory=dict_row).execute(_SERVER).fetchall()
    # A pooler makes up the process id that it gives at connection.
    pooled = server.pop("pid") != conn.info.backend_pid
    local = server.pop("on_loopback") and conn.info.hostaddr in ("", "127.0.0.1", "::1")
    roles = conn.execute("SELECT rolname, rolconnlimit, rolsuper FROM pg_roles").fetchall()
    return Facts(
        **server,
        role=conn.info.user,
        database=conn.info.dbname,
        local_cores=os.cpu_count() if local else None,
        graphs=_column(conn, _GRAPHS) if server["agensgraph"] else [],
        slow_labels=_column(conn, _SLOW_LABELS) if server["agensgraph"] else [],
        superusers={name for name, _, is_superuser in roles if is_superuser},
        role_limits={name: limit for name, limit, _ in roles},
        database_limits=dict(conn.execute("SELECT datname, datconnlimit FROM pg_database")),
        holders=conn.cursor(row_factory=class_row(Holder)).execute(_HOLDERS).fetchall(),
        pooler=inspect_pooler(conn, dsn, plan) if pooled else None,
    )


def _column(conn: psycopg.Connection[Any], query: str) -> list[str]:
    return [name for (name,) in conn.execute(query)]
