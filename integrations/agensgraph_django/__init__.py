"""A Django database backend on the pool: `"ENGINE": "agensgraph_django"`."""

from typing import TYPE_CHECKING, cast

try:
    from django import db
except ImportError as error:
    raise ImportError(
        "the Django backend needs an extra: install agensgraph-pool[django]"
    ) from error

if TYPE_CHECKING:
    from .base import DatabaseWrapper

__all__ = ["connection"]

connection = cast("DatabaseWrapper", db.connection)
"""Django's own, with this backend's methods in its type."""
