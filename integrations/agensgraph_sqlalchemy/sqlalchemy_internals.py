"""Every name of SQLAlchemy's that we use and that it does not offer to applications."""

from typing import Any, cast

import sqlalchemy
from sqlalchemy import Connection
from sqlalchemy.dialects.postgresql.psycopg import AsyncAdapt_psycopg_connection, PGDialect_psycopg
from sqlalchemy.engine.base import OptionEngine
from sqlalchemy.engine.interfaces import DBAPIConnection
from sqlalchemy.orm import Session, SessionTransaction

from ._dialect import conn_of

__all__ = ["OptionEngine"]

_ADAPTER_TAKES_MODULE = not sqlalchemy.__version__.startswith("2.0.")


def as_dbapi(dialect: PGDialect_psycopg, conn: object) -> DBAPIConnection:
    """SQLAlchemy puts a sync interface on an async connection."""
    if dialect.is_async:
        module = [dialect.loaded_dbapi] * _ADAPTER_TAKES_MODULE
        conn = AsyncAdapt_psycopg_connection(*module, conn)  # type: ignore[call-arg,arg-type]
    return cast(DBAPIConnection, conn)


def connections_of(session: Session) -> set[tuple[Connection, bool]]:
    """Those of its transaction, each with whether the session made it."""
    held = transaction._connections.values() if (transaction := session.get_transaction()) else ()
    return {(connection, made) for connection, _, _, made in held}


def settle(transaction: SessionTransaction, kept: bool) -> None:
    """Bring a session's objects in line with a commit or a rollback that it did not make.

    The session's own would fire events and expire every object, which an async session
    cannot load again.
    """
    if not kept:
        transaction._restore_snapshot(dirty_only=True)
    transaction._take_snapshot()


class StartsSilently(PGDialect_psycopg):
    """Learns of the server with no statement, since the transaction is the borrower's."""

    def _get_server_version_info(self, connection: Connection) -> tuple[int, int]:
        return divmod(int(conn_of(connection).info.server_version), 10000)

    def _set_backslash_escapes(self, connection: Connection) -> None:
        info = conn_of(connection).info
        self._backslash_escapes = info.parameter_status("standard_conforming_strings") == "off"

    def _get_default_schema_name(self, connection: Connection) -> Any:
        return None  # It differs from one borrow to the next.

    def get_default_isolation_level(self, dbapi_conn: DBAPIConnection) -> Any:
        return None


def _check() -> None:
    dialect = PGDialect_psycopg()  # type: ignore[no-untyped-call]
    needs = [
        (Session().begin(), "_connections"),
        (SessionTransaction, "_restore_snapshot _take_snapshot"),
        (dialect, "_get_server_version_info _get_default_schema_name _set_backslash_escapes"),
    ]
    missing = [name for owner, names in needs for name in names.split() if not hasattr(owner, name)]
    if missing:
        raise ImportError(
            f"SQLAlchemy {sqlalchemy.__version__} has no {', '.join(missing)}, which "
            "agensgraph-pool needs: upgrade agensgraph-pool, or pin SQLAlchemy"
        )


_check()
