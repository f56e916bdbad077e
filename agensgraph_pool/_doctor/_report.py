"""The findings, in the shape that `--json` prints."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ._limits import Limit, check_limits, demand_by_route
from ._model import Facts, Plan, Service

Report = dict[str, Any]

_BUSY_PER_CORE = 4


def diagnose(plan: Plan, facts: Facts) -> Report:
    limits = check_limits(plan, facts)
    verdicts = {limit.fits for limit in limits}
    activity = _activity(plan, facts)
    return {
        "fits": False if False in verdicts else None if None in verdicts else True,
        "server": {
            "postgresql": facts.postgresql,
            "agensgraph": facts.agensgraph,
            "standby": facts.standby,
            "graphs": facts.graphs,
        },
        "pooler": _pooler(plan, facts),
        "services": [_service(service, facts) for service in plan.services],
        "limits": [asdict(limit) for limit in limits],
        "holders": [asdict(holder) for holder in facts.holders],
        "activity": activity,
        "warnings": [
            *_idle_timeouts(plan, facts),
            *_outsiders(plan, facts, limits),
            *_load(activity),
            *_unused_options(plan, facts),
            *map(_slow_planning, facts.slow_labels),
        ],
    }


def _service(service: Service, facts: Facts) -> Report:
    role, database = facts.login(service)
    return asdict(service) | {
        "role": role,
        "database": database,
        "connections": service.connections,
    }


def _pooler(plan: Plan, facts: Facts) -> Report | None:
    if facts.pooler is None:
        return None
    modes = {route.mode for route, _ in demand_by_route(plan, facts) if route.mode}
    return {"version": facts.pooler.version, "modes": sorted(modes)}


def _activity(plan: Plan, facts: Facts) -> Report:
    cores = plan.cores or facts.local_cores
    active = sum(holder.connections for holder in facts.holders if holder.state == "active")
    return {
        "connections": sum(holder.connections for holder in facts.holders),
        "active": active,
        "hidden": sum(holder.connections for holder in facts.holders if holder.state is None),
        "cores": cores,
        "active_per_core": round(active / cores, 2) if cores else None,
    }


def _idle_timeouts(plan: Plan, facts: Facts) -> Iterator[str]:
    timeouts = {
        "The server's idle_session_timeout": facts.idle_session_timeout,
        "The pooler's client_idle_timeout": facts.pooler and facts.pooler.client_idle_timeout,
    }
    # max_idle closes connections above min_size only; the rest idle until max_lifetime.
    ours = {"max_idle": plan.max_idle, "max_lifetime": plan.max_lifetime}
    for name, timeout in timeouts.items():
        if timeout and timeout < plan.max_lifetime:
            longer = " and ".join(f"{key} ({s:g} s)" for key, s in ours.items() if s > timeout)
            yield (
                f"{name} ({timeout:g} s) is shorter than the pool's {longer}, so it closes "
                f"resting connections. Set max_lifetime below {timeout:g}, or raise the timeout."
            )


def _outsiders(plan: Plan, facts: Facts, limits: list[Limit]) -> Iterator[str]:
    planned = {(route.role, route.database) for route, _ in demand_by_route(plan, facts)}
    others = sum(h.connections for h in facts.holders if (h.role, h.database) not in planned)
    server = next(limit for limit in limits if limit.name.startswith("max_connections"))
    room = facts.max_connections - facts.reserved - server.planned
    if 0 <= room < others:
        yield (
            f"Roles and databases outside the plan hold {others} connections now, and the plan "
            f"leaves {room}. Add them with --service or --job."
        )


def _unused_options(plan: Plan, facts: Facts) -> Iterator[str]:
    if facts.pooler is None and (plan.pooler_clients or plan.pooler_size):
        yield (
            "The DSN leads to no pooler, so --pooler-clients and --pooler-size were not used. "
            "Give the pooler's DSN to check its limits."
        )


def _slow_planning(label: str) -> str:
    return (
        f"The statistics of {label} make two or more hops slow to plan. Lower its target with: "
        f'ALTER TABLE {label} ALTER start SET STATISTICS 100, ALTER "end" SET STATISTICS 100; '
        f"ANALYZE {label};"
    )


def _load(activity: Report) -> Iterator[str]:
    if (activity["active_per_core"] or 0) > _BUSY_PER_CORE:
        yield (
            f"More than {_BUSY_PER_CORE} connections per core are active. Unless they wait for "
            "disks or locks, smaller pools will serve the same load sooner."
        )
