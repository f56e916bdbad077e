"""OpenTelemetry metrics and spans, under its semantic conventions for database clients."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from threading import Lock
from typing import NamedTuple
from weakref import WeakKeyDictionary

from .pool import AsyncConnectionPool, ConnectionPool

try:
    from opentelemetry import metrics, trace

    from ._tracing import POOL_NAME, Spans
except ImportError as error:
    raise ImportError("metrics need an extra: install agensgraph-pool[otel]") from error

__all__ = ["instrument", "uninstrument"]

_Pool = ConnectionPool | AsyncConnectionPool
# The default boundaries are for milliseconds, and would put every borrow in one bucket.
_SECONDS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10, 30)
_TIMINGS = {
    "create": "The time it took to create a new connection",
    "wait": "The time it took to obtain a connection from the pool",
    "use": "The time between borrowing a connection and returning it",
}


class _Figure(NamedTuple):
    name: str
    unit: str
    description: str
    read: Callable[[dict[str, int]], dict[str, int]]
    """From the pool's statistics to a number for each value of `attribute`."""
    attribute: str = ""


_LEVELS = (
    _Figure(
        "db.client.connection.count",
        "{connection}",
        "The connections in each state",
        lambda s: {"idle": s["pool_available"], "used": s["lent"]},
        "db.client.connection.state",
    ),
    _Figure(
        "db.client.connection.limit",
        "{connection}",
        "The most open connections allowed",
        lambda s: {"": s["pool_max"]} if s["pool_max"] else {},
    ),
    _Figure(
        "db.client.connection.idle.min",
        "{connection}",
        "The connections kept open however idle",
        lambda s: {"": s["pool_min"]},
    ),
    _Figure(
        "db.client.connection.pending_requests",
        "{request}",
        "The borrowers that wait for a connection",
        lambda s: {"": s["requests_waiting"]},
    ),
)
_TOTALS = (
    _Figure(
        "db.client.connection.timeouts",
        "{timeout}",
        "The borrowers that got no connection",
        lambda s: {"": s["requests_errors"]},
    ),
    _Figure(
        "agensgraph_pool.generations",
        "{generation}",
        "The restarts, failovers and calls of invalidate()",
        lambda s: {"": s["generation"]},
    ),
    _Figure(
        "agensgraph_pool.connection.errors",
        "{error}",
        "The attempts to connect that failed",
        lambda s: {"": s["connections_errors"]},
    ),
    _Figure(
        "agensgraph_pool.connection.discards",
        "{connection}",
        "The connections closed as unfit to lend",
        lambda s: {
            "lost": s["connections_lost"],
            "retired": s["connections_retired"],
            "interrupted": s["connections_interrupted"],
            "returned_bad": s["returns_bad"],
        },
        "agensgraph_pool.discard.reason",
    ),
)


class _Instruments:
    """One set for all the pools of a provider, which takes only one instrument of each name."""

    def __init__(self, provider: metrics.MeterProvider) -> None:
        meter = provider.get_meter("agensgraph_pool", version("agensgraph-pool"))
        self._histograms = {
            kind: meter.create_histogram(
                f"db.client.connection.{kind}_time",
                "s",
                description,
                explicit_bucket_boundaries_advisory=_SECONDS,
            )
            for kind, description in _TIMINGS.items()
        }
        self.durations = meter.create_histogram(
            "db.client.operation.duration",
            "s",
            "The time that a statement took",
            explicit_bucket_boundaries_advisory=_SECONDS,
        )
        for create, figures in (
            (meter.create_observable_up_down_counter, _LEVELS),
            (meter.create_observable_counter, _TOTALS),
        ):
            for figure in figures:
                observe = partial(self._observe, figure)
                create(figure.name, [observe], figure.unit, figure.description)

    def record(self, attributes: dict[str, str], kind: str, seconds: float) -> None:
        self._histograms[kind].record(seconds, attributes)

    def _observe(self, figure: _Figure, _: object) -> Iterator[metrics.Observation]:
        with _lock:
            pools = [pool for pool, its in _watched.items() if its is self and not pool.closed]
        sums: Counter[tuple[str, str]] = Counter()
        for pool in pools:
            stats = pool.get_stats(lifetime=True) | {"lent": pool.connections_lent}
            for part, number in figure.read(stats).items():
                sums[pool.name, part] += number
        for (name, part), number in sums.items():
            parts = {figure.attribute: part} if part else {}
            yield metrics.Observation(number, {POOL_NAME: name} | parts)


_lock = Lock()
_watched: WeakKeyDictionary[_Pool, _Instruments] = WeakKeyDictionary()
_of_provider: WeakKeyDictionary[object, _Instruments] = WeakKeyDictionary()


def instrument(
    pool: _Pool,
    meter_provider: metrics.MeterProvider | None = None,
    tracer_provider: trace.TracerProvider | None = None,
) -> None:
    """Report a pool to these providers, or to the global ones, which may be set later."""
    if not isinstance(pool, _Pool):
        raise TypeError(f"instrument() takes a pool of agensgraph_pool, got {type(pool).__name__}")
    provider = meter_provider or metrics.get_meter_provider()
    # The global provider is a stand-in until it is set, and both are to share one set.
    key = metrics if provider is metrics.get_meter_provider() else provider
    instruments = _of_provider.get(key) or _of_provider.setdefault(key, _Instruments(provider))
    with _lock:
        _watched[pool] = instruments
    pool.on_timing = partial(instruments.record, {POOL_NAME: pool.name})
    pool.tracer = Spans(pool.name, tracer_provider, instruments.durations)


def uninstrument(pool: _Pool) -> None:
    """Stop reporting a pool."""
    with _lock:
        if _watched.pop(pool, None):
            pool.on_timing = pool.tracer = None
