"""The three tenant rules of docs/requests.md: whose work a borrow may do."""

import logging
import sys
import threading
from collections.abc import Iterable
from typing import Any, NoReturn

from ._policy.options import Options
from ._policy.settings import Tenant
from .errors import TenantError
from .scope import GRAPH, Inherited, Phase, Scope, exemptions, is_part, kinds_of

logger = logging.getLogger("agensgraph_pool")

Changes = dict[str, str | None]
"""New values by name. None gives a graph or a setting up."""

_OUTLIVED = (
    "the {what} would come from {scope}, which has ended, so this code may by now work for anyone. "
    "Open `with pool.scope({cure}):` around work that outlives a scope, with the tenant's "
    "role and settings, or `pool.scope(inherit=False)` around work that has no tenant"
)
_AFTER_FAILURE = (
    "the route has raised, and the scope that gave it its {what} has ended. Use `get_conn()`, "
    "which has the route's tenant, or open `pool.scope(inherit=False)` around work that has none"
)
_NO_REQUEST = (
    "this thread is outside any request, and requests choose their {what}. Start its work through "
    "`contextvars.copy_context().run`, or open `with pool.scope({cure}):` in it, with the tenant's "
    "role and settings, or `pool.scope(inherit=False)` if it has no tenant"
)
_OTHER_TENANT = (
    "this connection has another {what} than the current scope gives, and a connection has one "
    "tenant. Borrow inside the scope with `pool.connection()`, or make an engine's session there"
)
_OTHER_REQUEST = (
    "this connection has the {what} of another request, {scope}. Return it, or close its session, "
    "when its request ends: for a scoped_session, call `remove()`"
)
_LAPSED = (
    "the request's connection has the {what} of a pool.scope() that has ended, and a connection "
    "has one tenant. Use `pool.connection()` inside that scope"
)


def named_by(tenant: Tenant) -> set[str]:
    return {*dict(tenant.settings), *[GRAPH] * (tenant.graph is not None)}


def check_new_borrow(
    options: Options[Any], scope: Scope | None, given: Inherited, named: set[str]
) -> None:
    """Rules 1 and 2. `named` is what the borrow gives itself."""
    if not options.require_scope:
        return
    parts = set(filter(is_part, named))
    for name, each in given.items():
        if each.is_part and name not in named:
            if each.scope.has_lapsed:
                kinds = options.chosen_by_requests | kinds_of(given)
                _refuse(_OUTLIVED, [name], each.scope, kinds)
            parts.add(name)
    request = next((it for it in scope.lineage() if it is scope.request), None) if scope else None
    if request and request.failed_route:
        had = request.failed_route.known(options)[0]
        if lost := [name for name, each in had.items() if each.is_part and name not in parts]:
            _refuse(_AFTER_FAILURE, lost)
    if not (lacking := options.chosen_by_requests - kinds_of(parts)):
        return
    for owner, kind, chooser in scope.unanswered(options) if scope else ():
        # A function that was never asked might have given a role, which this borrow would drop.
        if owner.phase is Phase.ENDED and kind in lacking and not (parts and chooser.was_asked):
            _refuse(_OUTLIVED, [kind], owner, options.chosen_by_requests)
    if request and request.phase is Phase.ENDED and not parts:
        _refuse(_OUTLIVED, lacking, request, options.chosen_by_requests)
    if not ((scope and scope.starts_clean) or _is_left_alone()):
        _refuse(_NO_REQUEST, lacking, None, options.chosen_by_requests)


def _is_left_alone() -> bool:
    gevent = sys.modules.get("gevent")
    is_greenlet = gevent is not None and isinstance(gevent.getcurrent(), gevent.Greenlet)
    is_main = not is_greenlet and threading.get_ident() == threading.main_thread().ident
    return is_main or any(is_exempt() for is_exempt in exemptions)


class Tenancy:
    """Where the parts of one borrow's tenant came from."""

    __slots__ = ("_inherited", "_request", "named")

    def __init__(self, scope: Scope | None, inherited: Inherited, named: set[str]) -> None:
        self._request, self._inherited = scope and scope.request, dict(inherited)
        self.named = named
        """What the borrower has chosen for this borrow, which no scope has a say in."""

    def _parts(self) -> list[str]:
        return [
            name for name, it in self._inherited.items() if it.is_part and name not in self.named
        ]

    def check(
        self, scope: Scope | None, given: Inherited, graph: str | None, takes_any: bool = False
    ) -> Changes:
        """Rule 3. Gives what a request's connection gains. `graph` is the pool's own.

        `takes_any` is for a connection that is asked for in `scope`, whatever kind that is.
        """
        request, origin, parts = scope and scope.request, self._request, self._parts()
        # A plain thread may be handed the connection of a request that is still open.
        if parts and origin and request is not origin and (request or origin.phase is Phase.ENDED):
            _refuse(_OTHER_REQUEST, parts, origin)
        gained, others = {}, []
        takes_any = takes_any or bool(origin and origin.is_in_dependency)
        for name, wanted in given.items():
            held = self._inherited.get(name)
            if name in self.named or (held and held.value == wanted.value):
                continue
            may_gain = request is origin and (takes_any or wanted.scope.encloses_route)
            if may_gain and name not in parts:
                gained[name] = wanted
            elif wanted.is_part and (held or name != GRAPH or wanted.value != graph):
                others.append(name)
        if others:
            _refuse(_OTHER_TENANT, others)
        self._inherited |= gained
        return {name: each.value for name, each in gained.items()}

    def check_lapsed(self, given: Inherited) -> None:
        """A route that asks again for its connection must not get an ended scope's tenant."""
        ended = [it for it in self._parts() if self._inherited[it].scope.phase is Phase.ENDED]
        if lapsed := [name for name in ended if name not in given]:
            _refuse(_LAPSED, lapsed)

    def follow(self, given: Inherited) -> Changes:
        """For a connection that is no handle, and takes whatever the current scope gives."""
        held, self._inherited = self._inherited, dict(given)
        before = {name: each.value for name, each in held.items()}
        after = dict.fromkeys(held) | {name: each.value for name, each in given.items()}
        return {n: it for n, it in after.items() if it != before.get(n) and n not in self.named}


def _refuse(
    template: str, names: Iterable[str], scope: Scope | None = None, kinds: Iterable[str] = ()
) -> NoReturn:
    """The message has the names of the parts, and never their values."""
    what = " and ".join(sorted("graph" if name == GRAPH else name for name in names))
    cure = ", ".join(f"{kind}=..." for kind in sorted(kinds))
    message = template.format(what=what, scope=scope, cure=cure)
    logger.error("%s", message)
    raise TenantError(message)
