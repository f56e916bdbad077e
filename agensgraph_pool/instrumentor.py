"""The entry point of `opentelemetry-instrument`: `metrics.instrument()` for each new pool."""

from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

from opentelemetry.instrumentation.instrumentor import BaseInstrumentor  # type: ignore[attr-defined,unused-ignore]

from . import metrics
from ._policy.options import creation_hooks

__all__ = ["PoolInstrumentor"]


class PoolInstrumentor(BaseInstrumentor):  # type: ignore[misc,unused-ignore]
    _hook: Callable[[Any], None]
    _pools: WeakSet[Any]

    def instrumentation_dependencies(self) -> Collection[str]:
        return ()

    def _instrument(self, **providers: Any) -> None:
        def hook(pool: Any) -> None:
            self._pools.add(pool)
            metrics.instrument(
                pool, providers.get("meter_provider"), providers.get("tracer_provider")
            )

        self._hook, self._pools = hook, WeakSet()
        creation_hooks.append(hook)

    def _uninstrument(self, **_: Any) -> None:
        creation_hooks.remove(self._hook)
        for pool in self._pools:
            metrics.uninstrument(pool)
