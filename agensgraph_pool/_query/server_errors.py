"""What an error of the server means: a lost race, or a check that a rule wrote."""

import psycopg

from .rules import calls, writes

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


def explain_error(error: psycopg.Error) -> psycopg.Error | None:
    """What the server's error means, if a check that a rule wrote raised it."""
    message = error.diag.message_primary or ""
    if error.sqlstate == "42704" and writes.NO_MAP in message:
        return psycopg.DataError(writes.GAVE_NO_MAP)
    if f"{calls.NO_STRING} (jsonb"[1:] in message:
        return psycopg.DataError(calls.GAVE_NO_STRING)
    if error.sqlstate == "42704" and (unmet := calls.UNMET_NEED.search(message)):
        return psycopg.DataError(f"{unmet[0]}, and was given another kind of value")
    return None
