"""Keeping a borrow read-only, whatever text it is given.

Each statement is sent behind `STAY_READ_ONLY`, so none can free the next. What is left to refuse
is a text that could both leave read-only and write. The check is made before a script runs, so it
misses a script that turns itself read-only.
"""

import re
from collections.abc import Sequence

from psycopg.abc import Buffer
from psycopg.errors import ReadOnlySqlTransaction

from .._query import UNKNOWN_SETTING, Kind, Statement, settings_named

STAY_READ_ONLY = b"SET TRANSACTION READ ONLY"

_LEAVING = {UNKNOWN_SETTING, "transaction_read_only", "default_transaction_read_only"}
# The server forgets to check such a statement, and makes the table.
_MAKES_TABLE = re.compile(rb"\banaly[sz]e\b.*\b(create|into|refresh|execute)\b", re.I | re.S)


def check_read_only(
    statement: Statement, values: Sequence[Buffer | None] | None, in_transaction: bool
) -> None:
    commands = statement.commands
    sets_mode = any(it.kind is Kind.BEGIN or b"transaction" in it.words[1:3] for it in commands)
    if any(it.words[0] == b"do" for it in commands):
        refused = "DO"
    elif any(it.words[0] == b"explain" for it in commands) and _MAKES_TABLE.search(statement.text):
        refused = "EXPLAIN ANALYZE of what may create something"
    elif len(commands) > 1 and (
        not statement.reads_only or any(it.kind is Kind.END for it in commands)
    ):
        refused = "a script that does more than plainly read (send its statements one by one)"
    elif not _LEAVING.isdisjoint(settings_named(statement, values)) or (
        sets_mode and b"write" in statement.text.lower()
    ):
        refused = "what may change the transaction's access mode"
    elif statement.writes and not in_transaction:  # psycopg alone would ignore read_only here.
        refused = "a write"
    else:
        return
    raise ReadOnlySqlTransaction(f"cannot execute {refused} while conn.read_only is set")
