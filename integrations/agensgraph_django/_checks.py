"""What `manage.py check` says about the settings. It connects to nothing."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from ._sources import Source

if TYPE_CHECKING:
    from .base import DatabaseWrapper


def pooled_databases() -> Iterator["DatabaseWrapper"]:
    from .base import DatabaseWrapper

    return (each for each in connections.all() if isinstance(each, DatabaseWrapper))


@checks.register("agensgraph")
def check_settings(**_: object) -> list[checks.CheckMessage]:
    problems: list[checks.CheckMessage] = []
    for wrapper in pooled_databases():
        try:
            Source(wrapper)
        except ImproperlyConfigured as error:
            problems.append(checks.Error(str(error), id="agensgraph.E001"))
    return problems
