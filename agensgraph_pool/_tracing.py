"""OpenTelemetry spans, under its semantic conventions for database clients.

Each span is made once its work has ended, in the caller's context, and dated back.
"""

import re
from importlib.metadata import version
from time import time_ns
from typing import Any

from opentelemetry import metrics, trace

from ._policy.queries import QueryEvent, without_literals

POOL_NAME = "db.client.connection.pool.name"

_SHORTEST_WAIT = 0.001
_LONGEST_TEXT = 10_000
_FIRST_WORD = re.compile(r"(?:[\s(]++|--[^\n]*+|/\*.*?\*/)*+([A-Za-z]{1,20})\b", re.DOTALL)


class Spans:
    def __init__(
        self, pool_name: str, provider: trace.TracerProvider | None, durations: metrics.Histogram
    ) -> None:
        self._tracer = trace.get_tracer("agensgraph_pool", version("agensgraph-pool"), provider)
        self._of_pool, self._durations = {POOL_NAME: pool_name}, durations

    def on_query(self, event: QueryEvent) -> None:
        attributes: dict[str, Any] = self._of_pool | _of_error(event.error)
        attributes |= {
            "db.system.name": "postgresql",
            "db.namespace": event.database,
            "server.address": event.host,
            "server.port": event.port,
        }
        name = event.database
        if word := _FIRST_WORD.match(event.query):
            name = attributes["db.query.summary"] = word[1].upper()
        # The text and the graph are left to the span, as each value would make another series.
        self._durations.record(event.seconds, attributes)
        of_span = {"db.query.text": without_literals(event.query[:_LONGEST_TEXT])}
        if event.graph:
            of_span["agensgraph.graph"] = event.graph
        self._add(name, trace.SpanKind.CLIENT, event.seconds, attributes | of_span, event.error)

    def on_wait(self, seconds: float, error: BaseException | None) -> None:
        if error or seconds >= _SHORTEST_WAIT:
            attributes = self._of_pool | _of_error(error)
            self._add("wait for a connection", trace.SpanKind.INTERNAL, seconds, attributes, error)

    def _add(
        self,
        name: str,
        kind: trace.SpanKind,
        seconds: float,
        attributes: dict[str, Any],
        error: BaseException | None,
    ) -> None:
        began = time_ns() - int(seconds * 1e9)
        span = self._tracer.start_span(name, kind=kind, attributes=attributes, start_time=began)
        if error:
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        span.end()


def _of_error(error: BaseException | None) -> dict[str, str]:
    """Its message is left out, since the server's can quote a parameter."""
    if sqlstate := getattr(error, "sqlstate", None):
        return {"error.type": sqlstate, "db.response.status_code": sqlstate}
    return {"error.type": type(error).__name__} if error else {}
