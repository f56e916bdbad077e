"""Django's cursors: the plain one, the named one, and the one that `execute_query` runs through."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from django.db.backends.utils import CursorWrapper
from psycopg.sql import Composable

from agensgraph_pool import Result

orm_is_running = ContextVar("agensgraph_orm_is_running", default=False)
"""Whether the running statement is the ORM's, which leaves no state on the session."""


class FetchedCursor(CursorWrapper):
    """An unnamed cursor has its rows already, so the ORM's reads of them need no wrapping."""

    def fetchmany(self, size: int = 0) -> Any:
        try:
            return self.cursor.fetchmany(size)
        except Exception:
            with self.db.wrap_database_errors:
                raise

    def close(self) -> None:
        self.cursor.close()


@cache
def pinning(theirs: type) -> type:
    """A class of named cursors, each of which keeps a detached borrow's connection while open."""

    class Cursor(theirs):  # type: ignore[misc]
        _pins = False

        def execute(self, *args: Any, **kwargs: Any) -> Any:
            if not self._pins:
                self._pins = True
                self.connection.borrow.pin()
            return super().execute(*args, **kwargs)

        def close(self) -> None:
            pins, self._pins = self._pins, False
            try:
                super().close()
            finally:
                if pins:
                    self.connection.borrow.unpin()

    return Cursor


def run_through(
    cursor: CursorWrapper, run: Callable[..., Result], query: str | Composable, params: Any
) -> Result:
    """Call `run` from the bottom of Django's `cursor.execute()`, so that its hooks all see it."""
    results: list[Result] = []
    text = query if isinstance(query, str) else query.as_string()

    def execute(sql: str, *args: Any) -> Result:
        # Hooks expect text. The pool needs a Composable, to keep its literals out of traces.
        results.append(run(query if sql is text else sql, *args))
        return results[-1]

    cursor.cursor.execute = execute
    answer = cursor.execute(text, params)
    # An execute_wrapper may answer by itself, or may not pass the answer on.
    return answer if isinstance(answer, Result) or not results else results[-1]


def runs_execute_query(cursor: object) -> bool:
    return "execute" in getattr(cursor, "__dict__", ())
