"""The one query that tells a new connection who answered, and in what state."""

from typing import NamedTuple

from .baseline import limit_from, literal
from .restarts import IDENTITY_COLUMNS, Identity, identity_from

_QUERY = b"""SELECT %s, pg_catalog.pg_backend_pid(), session_user,
    pg_catalog.current_setting('statement_timeout'), pg_catalog.current_setting('role'),
    pg_catalog.current_setting('graph_path', true), %s"""
_GRAPH_EXISTS = b"EXISTS (SELECT FROM pg_catalog.ag_graph WHERE graphname = %s)"


class Greeting(NamedTuple):
    identity: Identity
    pid: int
    login: str
    limit: int
    role: str
    graph: str
    graph_exists: bool


def greeting_query(graph: str | None) -> bytes:
    return _QUERY % (IDENTITY_COLUMNS, _GRAPH_EXISTS % literal(graph) if graph else b"false")


def greeting_from(row: list[str], address: str) -> Greeting:
    pid, login, limit, role, graph, exists = row[3:]
    identity = identity_from(row, address)
    return Greeting(identity, int(pid), login, limit_from(limit), role, graph, exists == "t")
