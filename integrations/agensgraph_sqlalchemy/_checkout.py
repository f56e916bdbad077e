"""One checkout of an engine: the borrow that it asks for, and later changes to it."""

from collections.abc import Callable, Mapping
from time import monotonic
from typing import Any

from greenlet import getcurrent  # type: ignore[import-untyped]

from agensgraph_pool import AsyncConnectionPool, Deadline
from agensgraph_pool.pool import calling_line
from agensgraph_pool.scope import Tenant, current_scope

from ._options import BorrowOptions

_PLUMBING = ("sqlalchemy.", "sqlmodel.", "agensgraph_sqlalchemy.", "contextlib")


class Checkout:
    """Seconds count from when the connection was asked for, even if they are set after it."""

    __slots__ = (
        *("_awaits_tenant", "_began", "_finish", "_given", "_holder", "_options"),
        *("_pool", "_scope"),
    )

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given, self._options = given, BorrowOptions.of(given)
        self._began, self._scope = monotonic(), current_scope()
        self._holder = None if self._scope and self._scope.name else _calling_line()

    def borrow(self, pool: Any, finish: Callable[[Any], Any]) -> Any:
        options, scope = self._options, self._scope
        self._pool, self._finish = pool, finish
        self._awaits_tenant = scope is not None and scope.known_tenant(pool, options.graph) is None
        return finish(
            pool.getconn(
                None,
                options.budget(),
                options.graph,
                settings=options.settings,
                holder=self._holder,
            )
        )

    def lags_behind(self, given: Mapping[str, Any]) -> bool:
        return given is not self._given or self._awaits_tenant

    def follow(self, conn: Any, given: Mapping[str, Any]) -> None:
        """Bring the borrow to a connection's execution options, and to its scope's tenant."""
        if given is not self._given:
            self._change(conn, BorrowOptions.of(given))
            self._given = given
        if self._awaits_tenant:
            self._take_tenant(conn)

    def _change(self, conn: Any, wanted: BorrowOptions) -> None:
        held = self._options
        if wanted.deadline != held.deadline:
            inherited = self._scope.deadline if self._scope else Deadline(None)
            conn.deadline = wanted.budget(monotonic() - self._began) or inherited
        if wanted.settings != held.settings:
            conn.settings = {**conn.settings, **(wanted.settings or {})}
        if wanted.graph != held.graph:
            self._finish(conn.graph(wanted.graph or self._inherited(None).graph))
        self._options = wanted

    def _take_tenant(self, conn: Any) -> None:
        """A session often signs the user in, and only then does a request know its tenant."""
        assert self._scope
        graph = self._options.graph
        tenant = self._inherited(graph)
        self._awaits_tenant = self._scope.known_tenant(self._pool, graph) is None
        if tenant.graph and not conn.graph_name:
            conn.use_graph(tenant.graph)
        if (settings := {**dict(tenant.settings), **conn.settings}) != conn.settings:
            conn.settings = settings

    def _inherited(self, graph: str | None) -> Tenant:
        if not self._scope:
            return Tenant(graph)
        is_async = isinstance(self._pool, AsyncConnectionPool)
        choose = self._scope.atenant if is_async else self._scope.tenant
        return self._finish(choose(self._pool, graph))  # type: ignore[no-any-return]


def _calling_line() -> object:
    """An async engine runs in a greenlet, and the application in its parent."""
    if line := calling_line(_PLUMBING):
        return line
    awaiter = getcurrent().parent
    return calling_line(_PLUMBING, awaiter.gr_frame) if awaiter else None
