"""What a test gives to `set_graph`, `set_settings` or `set_deadline` ends with the test."""

import sys
from functools import cache

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from agensgraph_pool.scope import Scope, current_scope, make_current

from ._scopes import CallScope
from .django_internals import atomic_of_test, replace

_saved: dict[object, Scope | None] = {}
"""The scope before the first call in each `atomic()` of a test or its class, or under None."""


def before_call(wrapper: BaseDatabaseWrapper) -> None:
    if tests := sys.modules.get("django.test.testcases"):
        _restore_before_teardown(tests.TransactionTestCase)
        _saved.setdefault(atomic_of_test(wrapper), current_scope())


def after_set_rollback(wrapper: BaseDatabaseWrapper) -> None:
    """`TestCase` ends each of its `atomic()` blocks by `set_rollback()`."""
    if _saved:
        _restore(wrapper.atomic_blocks[-1])


def _restore(*blocks: object) -> None:
    while _saved and next(reversed(_saved)) in blocks:
        _, scope = _saved.popitem()
        if type(current_scope()) is CallScope:
            make_current(scope)


@cache
def _restore_before_teardown(test_class: type) -> None:
    """Django's clean-up must not meet the test's deadline."""

    def tear_down(test: object) -> None:
        _restore(None, *map(atomic_of_test, connections.all()))
        stock(test)

    stock = replace(test_class, "_post_teardown", tear_down)
