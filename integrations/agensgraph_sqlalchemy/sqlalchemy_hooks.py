"""Every name of SQLAlchemy's that we use and it does not document."""

from typing import Any

import sqlalchemy
from sqlalchemy.dialects.postgresql.psycopg import AsyncAdapt_psycopg_connection

_ADAPTER_TAKES_MODULE = not sqlalchemy.__version__.startswith("2.0.")


def adapt_async(dbapi: Any, conn: Any) -> Any:
    """The sync face that SQLAlchemy puts on an async connection."""
    adapter: Any = AsyncAdapt_psycopg_connection
    return adapter(dbapi, conn) if _ADAPTER_TAKES_MODULE else adapter(conn)
