"""What a test gives to `set_graph`, `set_settings` or `set_deadline` ends with the test."""

import sys
from functools import cache

from agensgraph_pool.scope import Scope, current_scope

from . import _scopes, django_hooks


def undo_after_each_test() -> None:
    if "django.test.testcases" in sys.modules:
        _hook_test_cases()


@cache
def _hook_test_cases() -> None:
    django_hooks.around_test_cases(save=current_scope, restore=_restore)


def _restore(scope: Scope | None) -> None:
    now = current_scope()
    if isinstance(now, _scopes.ContextChoices):
        _scopes.switch_to(scope or now.outside)
