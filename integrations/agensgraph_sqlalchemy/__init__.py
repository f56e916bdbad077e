"""SQLAlchemy engines and sessions on an agensgraph_pool pool."""

from importlib.util import find_spec

if not (find_spec("sqlalchemy") and find_spec("greenlet")):
    raise ImportError("agensgraph_sqlalchemy needs an extra: install agensgraph-pool[sqlalchemy]")

from ._cypher import execute_query
from ._engine import create_async_engine, create_engine, pool_of
from ._session import session_on

__all__ = ["create_async_engine", "create_engine", "execute_query", "pool_of", "session_on"]
