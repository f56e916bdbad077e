"""What an error proves about the statement that met it."""

import psycopg
from psycopg.pq import DiagnosticField
from psycopg.pq.abc import PGresult

_NO_SERVER = ("server login has been failing", "cannot connect to server", "query_wait_timeout")


class NeverRan(psycopg.OperationalError):
    """The connection failed before the server reached the statement."""


def from_server(error: PGresult) -> bool:
    """libpq and PgBouncer make errors up when replies are lost, and those prove nothing."""
    return error.error_field(DiagnosticField.SEVERITY_NONLOCALIZED) is not None


def pooler_had_no_server(error: psycopg.Error) -> bool:
    """PgBouncer turned the client away before giving it a server connection."""
    message = error.diag.message_primary or ""
    return error.sqlstate == "08P01" and any(words in message for words in _NO_SERVER)


def is_stale_plan(error: psycopg.Error) -> bool:
    """A prepared statement is gone, or another session changed the columns that it returns."""
    return error.sqlstate == "26000" or (
        error.sqlstate == "0A000" and error.diag.source_function == "RevalidateCachedQuery"
    )
