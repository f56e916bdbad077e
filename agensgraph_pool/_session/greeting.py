"""The one query that tells a new connection who answered, and in what state."""

from typing import NamedTuple

from .._policy.settings import literal
from .baseline import limit_from
from .restarts import IDENTITY_COLUMNS, Identity, identity_from

_QUERY = b"""SELECT %s, pg_catalog.pg_backend_pid(), session_user,
    pg_catalog.current_setting('statement_timeout'), pg_catalog.current_setting('role'),
    pg_catalog.current_setting('transaction_read_only'),
    pg_catalog.has_table_privilege(1255::oid, 'SELECT'),
    (SELECT pg_catalog.bool_and(pg_catalog.has_table_privilege('public', name, 'SELECT'))
        FROM pg_catalog.unnest(
            '{pg_proc,pg_language,pg_depend,pg_namespace,pg_foreign_table}'::text[]) AS name)
        AND EXISTS (SELECT FROM pg_catalog.pg_language WHERE lanname = 'plpgsql'
            AND pg_catalog.has_language_privilege('public', oid, 'USAGE')),
    pg_catalog.current_setting('graph_path', true), pg_catalog.current_setting('search_path'),
    pg_catalog.inet_client_port(), %s"""
_GRAPH_EXISTS = b"EXISTS (SELECT FROM pg_catalog.ag_graph WHERE graphname = %s)"


class Greeting(NamedTuple):
    identity: Identity
    pid: int
    login: str
    limit: int
    role: str
    writable: bool
    reads_functions: bool
    """Whether the role may read pg_proc, whose oid is 1255."""
    reads_catalogs: bool
    """Whether every role may read those that go with a borrower's statements, and run DO."""
    graph: str
    search_path: str
    client_port: int
    """0 on a Unix socket."""
    graph_exists: bool


def greeting_query(graph: str | None) -> bytes:
    return _QUERY % (IDENTITY_COLUMNS, _GRAPH_EXISTS % literal(graph) if graph else b"false")


def greeting_from(row: list[str], address: str) -> Greeting:
    pid, login, limit, role, read_only, functions, catalogs, graph, path, port, exists = row[3:]
    return Greeting(
        identity=identity_from(row, address),
        pid=int(pid),
        login=login,
        limit=limit_from(limit),
        role=role,
        writable=read_only == "off",
        reads_functions=functions == "t",
        reads_catalogs=catalogs == "t",
        graph=graph,
        search_path=path,
        client_port=int(port or 0),
        graph_exists=exists == "t",
    )
