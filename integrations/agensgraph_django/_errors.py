"""Django's error classes, made to be the pool's as well."""

from types import TracebackType
from typing import TYPE_CHECKING

import psycopg
from django import db
from django.db.utils import DatabaseErrorWrapper

from agensgraph_pool import errors

from ._scopes import deadline_of

if TYPE_CHECKING:
    from .base import DatabaseWrapper


def _twin(ours: type[psycopg.Error]) -> type[Exception]:
    django = next(getattr(db, it.__name__) for it in ours.__mro__ if it.__name__ in db.__all__)
    return type(ours.__name__, (django, ours), {"__module__": __name__})


_TWINS = {ours: _twin(ours) for ours in (getattr(errors, name) for name in errors.__all__)}
# Celery and the parallel test runner pickle errors, and pickle looks a class up by its name.
globals().update({twin.__name__: twin for twin in _TWINS.values()})


def graph_is_missing(alias: str, graph: str | None) -> errors.GraphNotFound:
    if graph:
        database = "" if alias == db.DEFAULT_DB_ALIAS else f" --database {alias}"
        return errors.GraphNotFound(
            f"graph {graph!r} does not exist yet: run `manage.py migrate{database}` to create it"
        )
    return errors.GraphNotFound(
        "Cypher needs a graph: call `connection.set_graph()` first, or name one in "
        f'DATABASES[{alias!r}]["OPTIONS"]["graph"] and run `manage.py migrate`'
    )


class ErrorWrapper(DatabaseErrorWrapper):
    """Django enters this around each thing that it asks of a connection."""

    wrapper: "DatabaseWrapper"

    def __enter__(self) -> None:
        if (checkout := self.wrapper.checkout) and checkout.has_own_deadline:
            checkout.conn.deadline = deadline_of(self.wrapper.alias)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if (it := self.wrapper.checkout) and it.asks_for_state and it.conn.autocommit:
            it.detach_if_idle()
        if error is None or not isinstance(error, psycopg.Error) or isinstance(error, db.Error):
            return
        ours = error
        if error.diag.message_primary == "graph_path is NULL":
            graph = self.wrapper.settings_dict["OPTIONS"].get("graph")
            ours = graph_is_missing(self.wrapper.alias, graph)
        if twin := _TWINS.get(type(ours)):
            self.wrapper.errors_occurred = True
            raise twin(*ours.args).with_traceback(traceback) from error
        super().__exit__(kind, error, traceback)
