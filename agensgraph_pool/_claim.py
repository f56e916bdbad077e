"""What a borrower asks for, once its scope has filled in what it left open."""

from msgspec import Struct

from ._deadline import UNLIMITED, Deadline
from ._policy.holders import Holder
from ._policy.settings import NO_TENANT, Tenant, merged
from .scope import NOTHING, Inherited, Scope, tenant_of


class Claim(Struct, frozen=True):
    deadline: Deadline | None
    """None stands for the scope's."""
    tenant: Tenant = NO_TENANT
    holder: Holder = None
    has_context: bool = False
    """Whether a context manager ends the borrow, as against a call of `putconn()`."""
    timeout: float | None = None
    scope: Scope | None = None
    worker: object = None
    """In a scope, the task or thread that asked."""
    inherited: Inherited = NOTHING
    named: Tenant | None = None
    """The borrower's own arguments, once `tenant` has what it inherited too."""

    def resolved(self, scope: Scope | None, inherited: Inherited, worker: object) -> "Claim":
        """With the scope's tenant and name, and with `timeout` made a deadline."""
        deadline, holder = self.deadline, self.holder
        if self.timeout is not None:
            own, other = Deadline(self.timeout), deadline or (scope.deadline if scope else None)
            deadline = other if other and other.expires_at < own.expires_at else own
        named = tenant = self.tenant
        if scope is None:
            deadline = deadline or UNLIMITED
        elif isinstance(holder, tuple):
            holder = scope.name or holder
        if inherited:
            under = tenant_of({name: each.value for name, each in inherited.items()})
            tenant = Tenant(named.graph or under.graph, merged(under.settings, named.settings))
        return Claim(
            deadline,
            tenant,
            holder,
            self.has_context,
            self.timeout,
            scope,
            worker,
            inherited,
            named,
        )

    @property
    def budget(self) -> Deadline:
        return self.deadline or (self.scope.deadline if self.scope else UNLIMITED)

    @property
    def root(self) -> Scope | None:
        return self.scope and (self.scope.root or self.scope)

    @property
    def is_scopes_own(self) -> bool:
        """Whether this is a request's connection, which is held until its response."""
        return isinstance(self.holder, Scope)
