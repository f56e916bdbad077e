"""The entry point of `opentelemetry-instrument`: `metrics.instrument()` for each new pool."""

from collections.abc import Collection
from typing import Any
from weakref import WeakSet

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor  # type: ignore[attr-defined,unused-ignore]

from . import metrics
from ._policy.options import on_new_pool
from .pool import AsyncConnectionPool, ConnectionPool

__all__ = ["PoolInstrumentor"]


class PoolInstrumentor(BaseInstrumentor):  # type: ignore[misc,unused-ignore]
    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **providers: Any) -> None:
        self._providers = providers.get("meter_provider"), providers.get("tracer_provider")
        self._pools = WeakSet[ConnectionPool | AsyncConnectionPool]()
        on_new_pool.append(self._add)

    def _add(self, pool: ConnectionPool | AsyncConnectionPool) -> None:
        self._pools.add(pool)
        metrics.instrument(pool, *self._providers)

    def _uninstrument(self, **_: Any) -> None:
        on_new_pool.remove(self._add)
        for pool in self._pools:
            metrics.uninstrument(pool)
