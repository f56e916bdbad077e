"""Where a request is in the app."""

from starlette.types import Scope as ASGIScope

REQUEST_KEY = "agensgraph_pool.request"
SOURCES_KEY = "agensgraph_pool.sources"
"""In an ASGI scope: its sources, the innermost first, each with the scope that has its tenant."""


class Location:
    """The innermost ASGI scope that a request has reached. It names the request's borrows."""

    __slots__ = ("asgi",)

    def __init__(self, asgi: ASGIScope) -> None:
        self.asgi = asgi

    def move_to(self, asgi: ASGIScope) -> None:
        self.asgi = asgi

    def leave(self) -> None:
        """Keep a copy, to name tasks that outlive the request. The original points back here."""
        self.asgi = {**self.asgi}
        del self.asgi[REQUEST_KEY], self.asgi[SOURCES_KEY]

    def __str__(self) -> str:
        return route_of(self.asgi)


def route_of(asgi: ASGIScope) -> str:
    """A name for logs: the route's pattern, since the URL itself holds parameters."""
    # FastAPI's own route lacks the prefix that include_router() gave it.
    included = asgi["fastapi"].get("effective_route_context") if "fastapi" in asgi else None
    name = (
        getattr(included or asgi.get("route"), "path", None)
        or asgi.get("path_template")  # Litestar's.
        or getattr(asgi.get("endpoint"), "__qualname__", "request")
    )
    return f"{asgi.get('method', 'WebSocket')} {name}"
