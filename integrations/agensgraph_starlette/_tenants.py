"""A middleware's `graph=` and `settings=`."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from starlette.requests import HTTPConnection

from agensgraph_pool.scope import Pool, Scope

from ._location import Location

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

    def check(self, pool: Pool) -> None:
        """This also tells the pool that its requests choose a tenant."""
        if self.graph is not None and not callable(self.graph):
            raise TypeError("graph= is a function of the request: give a fixed graph to the pool")
        self.assign(Scope(), pool, Location({}))

    def add_nothing_to(self, outer: "Choosers") -> bool:
        return self.graph in (None, outer.graph) and self.settings in (None, outer.settings)

    def assign(self, scope: Scope, pool: Pool, location: Location) -> None:
        graph, settings = (
            partial(_ask, each, pool, location) if callable(each) else each for each in self
        )
        scope.assign(pool, graph, settings, fixed=True)  # type: ignore[arg-type]


def _ask(chooser: Callable[..., Any], pool: object, location: Location) -> Any:
    asgi = location.asgi
    asgi.setdefault("state", {})
    return chooser(HTTPConnection({**asgi, CHOOSING_KEY: pool}))
