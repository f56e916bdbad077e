"""Django's error classes, made to be the pool's as well."""

from types import TracebackType
from typing import TYPE_CHECKING

import psycopg
from django import db
from django.db.utils import DatabaseErrorWrapper

from agensgraph_pool import Deadline, errors

if TYPE_CHECKING:
    from .base import DatabaseWrapper


def _twin(ours: type[psycopg.Error]) -> type[Exception]:
    django = next(getattr(db, it.__name__) for it in ours.__mro__ if it.__name__ in db.__all__)
    return type(ours.__name__, (django, ours), {"__module__": __name__})


_TWINS = {ours: _twin(ours) for ours in (getattr(errors, name) for name in errors.__all__)}
# Celery and the parallel test runner pickle errors, and pickle looks a class up by its name.
globals().update({twin.__name__: twin for twin in _TWINS.values()})


def graph_is_missing(wrapper: "DatabaseWrapper") -> errors.GraphNotFound:
    if graph := wrapper.settings_dict["OPTIONS"].get("graph"):
        database = "" if wrapper.alias == db.DEFAULT_DB_ALIAS else f" --database {wrapper.alias}"
        return errors.GraphNotFound(
            f"graph {graph!r} does not exist yet: run `manage.py migrate{database}` to create it"
        )
    return errors.GraphNotFound(
        f'Cypher needs a graph: name one in DATABASES[{wrapper.alias!r}]["OPTIONS"]["graph"], '
        "and run `manage.py migrate`"
    )


class ErrorWrapper(DatabaseErrorWrapper):
    """Django enters this around each thing that it asks of a connection."""

    wrapper: "DatabaseWrapper"

    def __enter__(self) -> None:
        # The core renews this budget between transactions only, and an export may be a single one.
        if (conn := self.wrapper.connection) is not None and conn.statement_budget:
            conn.deadline = Deadline(conn.statement_budget)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or not isinstance(error, psycopg.Error) or isinstance(error, db.Error):
            return
        ours = error
        if error.diag.message_primary == "graph_path is NULL":
            ours = graph_is_missing(self.wrapper)
        if twin := _TWINS.get(type(ours)):
            self.wrapper.errors_occurred = True
            raise twin(*ours.args).with_traceback(traceback) from error
        super().__exit__(kind, error, traceback)
