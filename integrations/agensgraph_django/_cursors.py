"""Django's cursors: those that say when a connection may go back, and `execute_query`'s."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from django.db.backends import utils
from django.db.backends.postgresql import base as postgresql

from agensgraph_pool import Result

orm_is_running = ContextVar("agensgraph_orm_is_running", default=False)
_SAVEPOINT = re.compile(r'(RELEASE |ROLLBACK TO )?SAVEPOINT "\w+"')


class Cursor(utils.CursorWrapper):
    """Outside a request. Rows can be fetched only while the borrow lasts, so it is counted."""

    _borrow = None

    def __init__(self, cursor: Any, db: Any) -> None:
        super().__init__(cursor, db)
        self._borrow = db.borrow
        self._borrow.open_cursor()

    def execute(self, sql: Any, params: Any = None) -> Any:
        if not (borrow := self._borrow):
            return super().execute(sql, params)
        borrow.check_last_statement()
        try:
            return super().execute(sql, params)
        finally:
            if orm_is_running.get() or (isinstance(sql, str) and _SAVEPOINT.fullmatch(sql)):
                borrow.trust_last_statement()
            else:
                borrow.check_new_statement()

    def close(self) -> None:
        try:
            self.cursor.close()
        finally:
            self.__del__()

    def __del__(self) -> None:
        borrow, self._borrow = self._borrow, None
        if borrow:
            borrow.close_cursor()
            self.db.return_connection_if_idle()


class DebugCursor(Cursor, postgresql.CursorDebugWrapper):
    pass


def run_through(cursor: Any, run: Callable[..., Result], query: Any, params: object) -> Result:
    """Call `run` from the bottom of Django's `cursor.execute()`, so that its hooks all see it."""
    results: list[Result] = []
    text = query if isinstance(query, str) else query.as_string()

    def execute(sql: Any, *args: Any) -> Result:
        # Hooks expect text. The pool needs a Composable, to keep its literals out of traces.
        results.append(run(query if sql is text else sql, *args))
        return results[-1]

    cursor.cursor.execute = execute
    answer = cursor.execute(text, params)
    # An execute_wrapper may answer by itself, or may not pass the answer on.
    return answer if isinstance(answer, Result) or not results else results[-1]


def runs_execute_query(cursor: Any) -> bool:
    return "execute" in getattr(cursor, "__dict__", ())
