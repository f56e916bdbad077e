"""Which errors mean that a concurrent transaction got there first."""

import psycopg

# These messages are internal to the server, so they are never translated.
_LOST_RACES = (
    "unrecognized heap_update status: 4",
    "tuple concurrently updated",
    "tuple concurrently deleted",
)


def is_conflict(error: psycopg.Error) -> bool:
    """Whether the failed work, once rolled back, can succeed if it is simply run again."""
    match error.sqlstate:
        case "40001" | "40P01":
            return True
        case "XX000":
            return error.diag.message_primary in _LOST_RACES
        case "23505" | "42P07" | "42710":
            # The first use of a label creates it, with a statement of the server's own.
            context = error.diag.context or ""
            return 'CREATE VLABEL "' in context or 'CREATE ELABEL "' in context
    return False
