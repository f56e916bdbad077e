"""Litestar answers every exception itself, and tells only its `after_exception` hooks."""

from typing import Any

from starlette.types import Scope as ASGIScope

from ._answers import answer_for
from ._location import REQUEST_KEY


def watch_litestar(app: Any) -> None:
    """Does nothing for an app of another kind."""
    hooks = getattr(app, "after_exception", None)
    if isinstance(hooks, list) and _note_exception not in hooks:
        hooks.insert(0, _note_exception)


async def _note_exception(error: Exception, asgi: ASGIScope) -> None:
    if request := asgi.get(REQUEST_KEY):
        await request.transaction.fail()
        if answer_for(error, request):
            request.behind_500 = error
