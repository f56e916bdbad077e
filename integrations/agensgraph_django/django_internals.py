"""Every private name of Django and asgiref that we use, and the one way in which we patch them.

A name that is gone fails the import, since an override that Django no longer calls would not.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import update_wrapper
from traceback import walk_stack
from typing import Any, TypeVar, cast

import django
from asgiref import sync
from asgiref.local import Local
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.postgresql import base as postgresql

from agensgraph_pool import Connection

from . import _settings

F = TypeVar("F", bound=Callable[..., Any])


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"agensgraph_django needs {missing[0]}, which Django {django.__version__} or its "
            "asgiref does not have: upgrade agensgraph-pool"
        )


_require(postgresql.DatabaseWrapper, "_nodb_cursor", "_close", "run_and_clear_commit_hooks")
_require(connections, "_connections")
_require(sync.SyncToAsync, "thread_handler")
_require(Local(thread_critical=True), "_storage")


def replace(owner: type, name: str, method: F) -> F:
    """Give a class of Django's our method, or our setter for its property. Gives Django's own."""
    _require(owner, name)
    if isinstance(stock := getattr(owner, name), property):
        setattr(owner, name, stock.setter(method))
        return cast(F, stock.fset)
    setattr(owner, name, update_wrapper(method, stock))
    return cast(F, stock)


class PooledBackend(postgresql.DatabaseWrapper):
    """The private methods that a backend has to override."""

    return_connection: Callable[[], None]

    def configure_connection(self, conn: Connection) -> None:
        """A subclass sets up each new connection here."""

    def _close(self) -> None:
        self.return_connection()

    def _nodb_cursor(self) -> AbstractContextManager[Any]:
        """Creating and dropping databases needs no pool, and must leave none behind."""
        options = _settings.without_own(self.settings_dict["OPTIONS"])
        stock = postgresql.DatabaseWrapper(self.settings_dict | {"OPTIONS": options}, self.alias)
        return stock._nodb_cursor()


def runs_for_a_task() -> bool:
    """Whether `sync_to_async` called this. What asgiref notes in the thread outlasts the call."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return any(
        it.f_code.co_name == "thread_handler" and it.f_globals is vars(sync) for it in frames
    )


def keep_connections_per_greenlet() -> None:
    """If gevent patches after Django's import, all greenlets would share one connection."""
    handler: Any = connections
    if not isinstance(handler._connections._storage, threading.local):
        handler._connections = Local(thread_critical=True)


def atomic_of_test(wrapper: BaseDatabaseWrapper) -> object:
    """The innermost `atomic()` that a `TestCase` has opened, or None."""
    blocks: list[Any] = wrapper.atomic_blocks
    return next((block for block in reversed(blocks) if block._from_testcase), None)
