"""A middleware's `graph=` and `settings=`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from starlette.requests import HTTPConnection

from agensgraph_pool.scope import Phase, Scope, Tenant

from ._scope import Location

Settings: TypeAlias = Mapping[str, object]
GraphChooser: TypeAlias = Callable[[HTTPConnection], str | Awaitable[str | None] | None]
SettingsChooser: TypeAlias = Callable[
    [HTTPConnection], Settings | Awaitable[Settings | None] | None
]

CHOOSING_KEY = "agensgraph_pool.choosing"
"""In the ASGI scope that a chooser is given: the pool that it chooses for."""


class Choosers(NamedTuple):
    graph: GraphChooser | None
    settings: SettingsChooser | Settings | None

    def check(self) -> None:
        if self.graph is not None and not callable(self.graph):
            raise TypeError("graph= is a function of the request: give a fixed graph to the pool")
        Scope().assign(None, None, self.settings)  # type: ignore[arg-type]

    def add_nothing_to(self, outer: "Choosers") -> bool:
        return self.graph in (None, outer.graph) and self.settings in (None, outer.settings)

    def assign(self, scope: Scope, pool: object, location: Location) -> None:
        graph, settings = (
            partial(_ask, each, pool, location) if callable(each) else each for each in self
        )
        scope.assign(pool, graph, settings)  # type: ignore[arg-type]


class HeldTenant:
    """The tenant that a request's connection has inherited, which may not be the last word.

    A request often uses its connection to sign the user in, and only then knows the tenant.
    """

    __slots__ = ("_is_settled", "_scope", "_tenant")

    def __init__(self, conn: Any, pool: Any, scope: Scope) -> None:
        self._scope, self._tenant = scope, Tenant(conn.graph_name, (*conn.settings.items(),))
        self._is_settled = scope.known_tenant(pool) == self._tenant

    def may_differ_in(self, scope: Scope) -> bool:
        return scope is not self._scope or not self._is_settled

    async def follow(self, conn: Any, pool: object, scope: Scope) -> None:
        """Add what `scope` has now. A setting is never dropped, since it may be a role."""
        wanted = await scope.atenant(pool)
        held, graph = self._tenant, wanted.graph
        before, added = dict(held.settings), dict(wanted.settings)
        if self._scope.phase is not Phase.ENDED:
            graph = graph or held.graph
            changed = [name for name in added if before.get(name, added[name]) != added[name]]
            if changed or held.graph not in (None, graph):
                raise RuntimeError(_OTHER_TENANT.format(", ".join(changed) or "graph"))
        if graph != held.graph:
            conn.use_graph(graph)
        if news := dict(added.items() - before.items()):
            conn.settings = {**conn.settings, **news}
        self._tenant = Tenant(graph, tuple((before | added).items()))
        self._scope, self._is_settled = scope, scope.known_tenant(pool) is not None


_OTHER_TENANT = (
    "the request's connection already has another {} than this pool.scope() gives. Open the scope "
    "before anything asks for the connection, or use pool.connection() inside it"
)


def _ask(chooser: Callable[..., Any], pool: object, location: Location) -> Any:
    asgi = location.asgi
    asgi.setdefault("state", {})
    return chooser(HTTPConnection({**asgi, CHOOSING_KEY: pool}))
