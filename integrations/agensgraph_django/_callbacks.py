"""`on_commit` callbacks, which run later, when another graph or role may be in force."""

from collections.abc import Callable, Mapping
from typing import Any

from agensgraph_pool import ConnectionPool
from agensgraph_pool.scope import Scope, Tenant, current_scope

from . import _sources

Callback = Callable[[], object]


def under_present_tenant(callback: Callback) -> Callback:
    """With no tenant it stays as it is, for tests that look at it, until `ready_to_run()`."""
    return _TenantCallback(callback, tenants) if (tenants := _present_tenants()) else callback


def ready_to_run(callback: Callback) -> Callback:
    return callback if isinstance(callback, _TenantCallback) else _TenantCallback(callback, {})


def _present_tenants() -> dict[ConnectionPool, Tenant]:
    if not (scope := current_scope()):
        return {}
    known = {pool: scope.known_tenant(pool) for pool in _sources.pools().values()}
    return {pool: it for pool, it in known.items() if it and (it.graph or it.settings)}


class _TenantCallback:
    """It equals the callback and has its attributes, for `captureOnCommitCallbacks()`."""

    def __init__(self, callback: Callback, tenants: Mapping[ConnectionPool, Tenant]) -> None:
        self.__wrapped__, self._tenants = callback, tenants

    def __call__(self) -> object:
        if _present_tenants() == self._tenants:
            return self.__wrapped__()
        outer = current_scope()
        scope = Scope(outer.deadline if outer else None, inherit=False)
        for pool, tenant in self._tenants.items():
            scope.assign(pool, tenant.graph, dict(tenant.settings))
        with scope:
            return self.__wrapped__()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return other == self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)
