"""Sums the plan against each limit that applies to it."""

from collections import Counter
from dataclasses import dataclass, replace

from ._model import DoctorError, Facts, Plan, Route


@dataclass(frozen=True)
class Limit:
    name: str
    allowed: int | None
    planned: int
    fits: bool | None  # None where a pooler keeps the answer from us


def demand_by_route(plan: Plan, facts: Facts) -> list[tuple[Route, int]]:
    """How many client connections the plan makes along each route."""
    clients: Counter[tuple[str, str]] = Counter()
    for service in plan.services:
        clients[facts.login(service)] += service.connections
    return [(_route(login, plan, facts), count) for login, count in clients.items()]


def check_limits(plan: Plan, facts: Facts) -> list[Limit]:
    demand = demand_by_route(plan, facts)
    return _pooler_limits(demand, plan, facts) + _server_limits(demand, facts)


def _route(login: tuple[str, str], plan: Plan, facts: Facts) -> Route:
    route = Route(*login)
    if facts.pooler:
        route = facts.pooler.routes.get(login, route)
        route = replace(route, size=plan.pooler_size or route.size)
    if route.role not in facts.role_limits:
        raise DoctorError(f"the plan names the role {route.role!r}, which the server lacks")
    if route.database not in facts.database_limits:
        raise DoctorError(f"the plan names the database {route.database!r}, which the server lacks")
    return route


def _pooler_limits(demand: list[tuple[Route, int]], plan: Plan, facts: Facts) -> list[Limit]:
    if facts.pooler is None:
        return []
    max_clients = plan.pooler_clients or facts.pooler.max_clients
    limits = [_limit("pooler's clients", max_clients, sum(count for _, count in demand))]
    # In session mode even an idle client holds a server connection, so the rest wait for good.
    return limits + [
        _limit(f"pooler's sessions for {route.role} on {route.database}", route.size, count)
        for route, count in demand
        if route.mode == "session"
    ]


def _server_limits(demand: list[tuple[Route, int]], facts: Facts) -> list[Limit]:
    def limit(name: str, allowed: int, role: str = "", database: str = "") -> Limit:
        arriving = [
            (route.size, count)
            for route, count in demand
            if role in ("", route.role) and database in ("", route.database)
        ]
        checked = _limit(name, allowed, sum(min(size or n, n) for size, n in arriving))
        unknown_size = facts.pooler and any(size is None for size, _ in arriving)
        return replace(checked, fits=None) if unknown_size and not checked.fits else checked

    name = f"max_connections {facts.max_connections} less {facts.reserved} reserved"
    limits = [limit(name, facts.max_connections - facts.reserved)]
    # The server holds superusers to neither of the other limits.
    limited = [route for route, _ in demand if route.role not in facts.superusers]
    for role in sorted({route.role for route in limited}):
        if (allowed := facts.role_limits[role]) >= 0:
            limits.append(limit(f"role {role}", allowed, role=role))
    for database in sorted({route.database for route in limited}):
        if (allowed := facts.database_limits[database]) >= 0:
            limits.append(limit(f"database {database}", allowed, database=database))
    return limits


def _limit(name: str, allowed: int | None, planned: int) -> Limit:
    return Limit(name, allowed, planned, None if allowed is None else planned <= allowed)
