"""The part of a borrow that owns its tenant. `_tenancy.py` has the rules that it applies."""

from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import ref

import psycopg

from ..._claim import Claim
from ..._policy.options import Options
from ..._policy.settings import Settings, Tenant, in_order
from ..._session.carried import Carried
from ..._tenancy import Changes, Tenancy, check_new_borrow, named_by
from ...scope import GRAPH, NOTHING, Inherited, Scope
from ..backend import AsyncBackend

if TYPE_CHECKING:
    from ..handle.connection import AsyncConnection

SETTINGS_LOST = (
    "the settings or the role that were set on this connection could not be kept when it went back "
    "to the pool, because its transaction had failed or ended, or a setting's name was not plain "
    "to see. Give them as settings=, or borrow anew and set them again"
)


class AsyncBorrowTenant:
    options: Options[Any]
    claim: Claim
    backend: AsyncBackend | None
    _handle: "ref[AsyncConnection]"

    tenant: Tenant
    """What the borrower and its scope have chosen."""
    carried: Carried | None = None
    """What the borrower's SQL has set on top of that."""
    tracks_scope = False
    """Whether each statement takes the current scope's tenant, as Django's connection does."""
    _checked: Inherited | None
    """What the scope gave at the last check, which need not be repeated while that is the same."""
    _default_graph: str | None = None

    @cached_property
    def tenancy(self) -> Tenancy:
        claim = self.claim
        return Tenancy(claim.scope, claim.inherited, named_by(claim.named or claim.tenant))

    def tenant_in_force(self) -> Tenant:
        if self.carried is None:
            return self.tenant
        if self.carried.is_lost:
            raise psycopg.ProgrammingError(SETTINGS_LOST)
        self.carried.seen_before_commit = None
        return self.carried.applied_to(self.tenant)

    def ensure_carried(self) -> Carried:
        self.carried = self.carried or Carried()
        return self.carried

    def drop_carried(self) -> None:
        self.carried = None

    def use_graph(self, graph: str | None) -> None:
        self.tenant = Tenant(graph, self.tenant.settings)
        if self.carried:
            self.carried.override(["graph_path"])
        if self.backend:
            self.backend.session.state.forget_graph()

    def use_settings(self, settings: Settings) -> None:
        if self.carried:
            self.carried.override(name for name, _ in settings + self.tenant.settings)
        self.tenant = Tenant(self.tenant.graph, settings)

    def fall_back_on(self, graph: str | None) -> None:
        """Use `graph` where none is chosen. The pool's connections were opened without it."""
        self._default_graph = graph
        if not self.tenant.graph:
            self.use_graph(graph)

    def succeed(self, tenancy: Tenancy, tenant: Tenant) -> None:
        """Take over the tenant of a failed route's connection."""
        self._change_tenant(dict.fromkeys(named_by(self.tenant)))
        self._change_tenant({GRAPH: tenant.graph, **dict(tenant.settings)})
        self.tenancy, self._checked = tenancy, None

    def take_tenant(self, scope: Scope, checks_lapsed: bool = False) -> None:
        """Gain what `scope` gives so far, or refuse. The next statement asks its functions."""
        given = scope.known(self.options)[0]
        if given is not self._checked:
            if checks_lapsed:
                self.tenancy.check_lapsed(given)
            self._change_tenant(self.tenancy.check(scope, given, self.options.graph, True))

    def _check_tenant_for_commit(self, scope: Scope | None) -> None:
        given = scope.known(self.options)[0] if scope else NOTHING
        if given is not self._checked and not self.tracks_scope:
            self._change_tenant(self.tenancy.check(scope, given, self.options.graph))

    async def _check_tenant_for_statement(self, scope: Scope | None) -> None:
        tenancy, options = self.tenancy, self.options
        given = await scope.ainherited(options, GRAPH in tenancy.named) if scope else NOTHING
        if self.tracks_scope:
            check_new_borrow(options, scope, given, tenancy.named)
            self._change_tenant(tenancy.follow(given))
        else:
            self._change_tenant(tenancy.check(scope, given, options.graph))
        # With nothing given, there is no telling that the next statement is the same request's.
        self._checked = given if given or self.tracks_scope else None

    def _change_tenant(self, changes: Changes) -> None:
        if not changes:
            return
        self._checked = None
        if GRAPH in changes:
            # Through the handle, since the official driver's class keeps the graph's labels.
            named, user = set(self.tenancy.named), self._handle() or self
            user.use_graph(changes.pop(GRAPH) or self._default_graph)
            self.tenancy.named = named
        settings = dict(self.tenant.settings) | changes
        self.tenant = Tenant(
            self.tenant.graph, in_order({n: it for n, it in settings.items() if it is not None})
        )
        if self.carried:
            self.carried.override(changes)
