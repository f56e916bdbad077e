"""What an error proves about the statement that met it."""

import psycopg
from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

from .._query import Statement

_NEED_A_BLOCK = (b"lock", b"declare", b"savepoint", b"release")
_NO_SERVER = ("server login has been failing", "cannot connect to server", "query_wait_timeout")


class NeverRan(psycopg.OperationalError):
    """The connection failed before the server reached the statement."""


def check_runs_alone(statement: Statement) -> None:
    """In a transaction of ours, or PostgreSQL 18's pipeline, these would pass and do nothing."""
    for command in statement.commands:
        word = b"".join(command.words[:1])
        if word in _NEED_A_BLOCK and not statement.session_state:  # As a cursor WITH HOLD has.
            raise psycopg.errors.NoActiveSqlTransaction(
                f"{word.decode().upper()} can only be used in transaction blocks"
            )


def from_server(error: PGresult) -> bool:
    """libpq and PgBouncer make errors up when replies are lost, and those prove nothing."""
    return error.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) is not None


def from_pooler(error: Exception) -> bool:
    """Pgpool-II reports the loss of any one of its servers as a plain error, after a commit too."""
    result = getattr(error, "pgresult", None)
    return bool(result and result.error_field(DiagnosticField.SQLSTATE) and not from_server(result))


def pooler_had_no_server(error: psycopg.Error) -> bool:
    """PgBouncer turned the client away before giving it a server connection."""
    message = error.diag.message_primary or ""
    return error.sqlstate == "08P01" and any(words in message for words in _NO_SERVER)


def is_stale_plan(error: psycopg.Error) -> bool:
    """A prepared statement is gone, or another session changed the columns that it returns."""
    return error.sqlstate == "26000" or (
        error.sqlstate == "0A000" and error.diag.source_function == "RevalidateCachedQuery"
    )


def may_be_of_a_type(error: psycopg.Error) -> bool:
    """A value does not fit its type, no operator takes the type, or the type is gone."""
    return (error.sqlstate or "")[:2] in ("22", "42", "XX")


def is_refused_write(error: psycopg.Error) -> bool:
    """A standby meets some Cypher writes only when they ask for a transaction id."""
    message = error.diag.message_primary
    return error.sqlstate == "25006" or message == "cannot assign TransactionIds during recovery"


def failing_if(condition: bytes, reason: str) -> bytes:
    """SQL has no way to raise, so this query fails on a setting that cannot exist."""
    return b"SELECT pg_catalog.current_setting('%b') WHERE %b" % (reason.encode(), condition)


def has_failed_for(reason: str, error: psycopg.Error) -> bool:
    return error.sqlstate == "42704" and reason in (error.diag.message_primary or "")


# The server lets some Cypher writes through in a READ ONLY transaction.
READ_ONLY = "a write in a read-only transaction"
WRITABLE_CHECK = failing_if(
    b"pg_catalog.current_setting('transaction_read_only') = 'on'", READ_ONLY
)


def refused_write() -> psycopg.Error:
    return psycopg.errors.ReadOnlySqlTransaction(
        "cannot execute a Cypher write in a read-only transaction"
    )
