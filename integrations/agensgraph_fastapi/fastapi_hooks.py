"""Every private name of FastAPI's that we use."""

from typing import Any

from fastapi import routing
from fastapi.dependencies import utils

from agensgraph_starlette._scope import entering_dependency
from agensgraph_starlette.starlette_hooks import require

_solve_generator = require(utils, "_solve_generator", "FastAPI")
_merge_lifespans = require(routing, "_merge_lifespan_context", "FastAPI")


async def _solve_marked(*args: Any, **kwargs: Any) -> Any:
    """A session that a dependency begins encloses the response. One in a job's thread does not."""
    with entering_dependency():
        return await _solve_generator(*args, **kwargs)


def _merge_marked(*lifespans: Any) -> Any:
    """include_router() would hide that the app has a `pool_lifespan`."""
    merged = _merge_lifespans(*lifespans)
    for lifespan in lifespans:
        if hasattr(lifespan, "check_running"):
            merged.check_running = lifespan.check_running
    return merged


utils._solve_generator = _solve_marked
routing._merge_lifespan_context = _merge_marked  # type: ignore[assignment]
