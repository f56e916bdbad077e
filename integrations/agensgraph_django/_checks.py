"""What `manage.py check` says about the settings. It connects to nothing."""

from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from ._sources import Source
from .django_internals import PooledBackend


@checks.register("agensgraph")
def check_settings(**_: object) -> list[checks.CheckMessage]:
    problems: list[checks.CheckMessage] = []
    for wrapper in connections.all():
        try:
            if isinstance(wrapper, PooledBackend):
                Source(wrapper)
        except ImproperlyConfigured as error:
            problems.append(checks.Error(str(error), id="agensgraph.E001"))
    return problems
