"""What a test gives to `set_graph`, `set_settings` or `set_deadline` ends with the test."""

import sys
from functools import cache

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from agensgraph_pool.scope import Scope, current_scope, make_current

from . import django_hooks
from ._scopes import Choices

_saved: list[tuple[object, Scope | None]] = []
"""The scope before the first choice in each `atomic()` of a test or its class, or in none."""


def before_choice(wrapper: BaseDatabaseWrapper) -> None:
    if "django.test.testcases" in sys.modules:
        _hook_tests()
        block = django_hooks.block_of_test(wrapper)
        if not any(it is block for it, _ in _saved):
            _saved.append((block, current_scope()))


def end_block(wrapper: BaseDatabaseWrapper) -> None:
    """`TestCase` ends its blocks by `set_rollback()`."""
    if _saved and django_hooks.block_of_test(wrapper) is wrapper.atomic_blocks[-1]:
        _restore([wrapper.atomic_blocks[-1]])


def _restore(blocks: list[object]) -> None:
    while _saved and _saved[-1][0] in blocks:
        scope = _saved.pop()[1]
        if type(current_scope()) is Choices:
            make_current(scope)


@cache
def _hook_tests() -> None:
    """Cleaning up must not meet the test's deadline."""
    django_hooks.before_teardown(
        lambda: _restore([None, *map(django_hooks.block_of_test, connections.all())])
    )
