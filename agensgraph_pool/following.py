"""For adapters: keeping a request's connection on its tenant, and from a route that has failed."""

from contextvars import ContextVar
from functools import partial
from typing import Any

from .errors import ReleasedConnection
from .scope import Phase, Scope, Tenant

__all__ = ["Gate", "HeldTenant"]

_OTHER_TENANT = (
    "the request's connection already has another {} than this pool.scope() gives. Open the scope "
    "before anything asks for the connection, or use pool.connection() inside it"
)
_SHUT_OUT = (
    "the route that started this task has raised, and its work was rolled back. "
    "For work that should go on, borrow from the pool itself"
)

_passed: ContextVar["Gate"] = ContextVar("agensgraph_pool_gate")


class HeldTenant:
    """The tenant that a request's connection has inherited, which may not be the last word.

    A request often uses its connection to sign the user in, and only then knows the tenant.
    """

    __slots__ = ("_is_settled", "_is_sync", "_pool", "_scope", "_tenant")

    def __init__(self, conn: Any, pool: object, scope: Scope, is_sync: bool) -> None:
        self._pool, self._scope, self._is_sync = pool, scope, is_sync
        self._tenant = Tenant(conn.graph_name, (*conn.settings.items(),))
        self._is_settled = scope.known_tenant(pool) == self._tenant
        if not self._is_settled:
            conn.before_statement = self.catch_up

    def may_differ_in(self, scope: Scope) -> bool:
        return scope is not self._scope or not self._is_settled

    def catch_up(self, conn: Any) -> Any:
        """Take a chooser's late answer. Await it for an async connection."""
        if not self._is_sync:
            return self._acatch_up(conn)
        if not self._is_settled:
            self.follow(conn, self._scope, self._scope.tenant(self._pool))
        return None

    async def _acatch_up(self, conn: Any) -> None:
        if not self._is_settled:
            self.follow(conn, scope := self._scope, await scope.atenant(self._pool))

    def follow(self, conn: Any, scope: Scope, wanted: Tenant) -> None:
        """Take `wanted`, the tenant of `scope`. Refuses if an open scope has given another."""
        held = self._tenant
        before, after = dict(held.settings), dict(wanted.settings)
        graph = wanted.graph
        if self._scope.phase is not Phase.ENDED:
            if scope.root is None:  # A middleware, outside the scope that a dependency has open.
                graph, after = graph or held.graph, before | after
            changed = [name for name, value in before.items() if after.get(name) != value]
            if changed or held.graph not in (None, graph):
                raise RuntimeError(_OTHER_TENANT.format(", ".join(changed) or "graph"))
        if graph != held.graph:
            conn.use_graph(graph)
        if dropped := before.keys() - after.keys():
            kept = tuple(each for each in conn.settings.items() if each[0] not in dropped)
            conn.use_tenant(Tenant(conn.graph_name, kept))
        if news := dict(after.items() - before.items()):
            conn.settings = news
        self._tenant = Tenant(graph, tuple(after.items()))
        self._scope, self._is_settled = scope, scope.known_tenant(self._pool) is not None
        if not (self._is_settled or conn.before_statement):
            conn.before_statement = self.catch_up


class Gate:
    """Made when a route raises. The tasks that it had started would write after the rollback."""

    def admit_caller(self) -> None:
        """Let the running task through, and those that it starts from now on."""
        _passed.set(self)

    def guard(self, conn: Any, tenant: HeldTenant) -> None:
        conn.check_caller = self._check_caller
        conn.before_statement = partial(self._before_statement, tenant)

    def _check_caller(self) -> None:
        if _passed.get(None) is not self:
            raise ReleasedConnection(_SHUT_OUT)

    def _before_statement(self, tenant: HeldTenant, conn: Any) -> Any:
        self._check_caller()
        return tenant.catch_up(conn)
