"""OpenTelemetry spans, under its semantic conventions for database clients.

Each span is made once its work has ended, in the caller's context, and dated back.
"""

import re
from importlib.metadata import version
from time import time_ns
from typing import Any

from opentelemetry import trace

from ._policy.queries import QueryEvent

POOL_NAME = "db.client.connection.pool.name"

_SHORTEST_WAIT = 0.001
_FIRST_WORD = re.compile(r"(?:[\s(]++|--[^\n]*+|/\*.*?\*/)*+([A-Za-z]{1,20})\b", re.DOTALL)


class Spans:
    def __init__(self, pool_name: str, provider: trace.TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("agensgraph_pool", version("agensgraph-pool"), provider)
        self._of_pool = {"db.system.name": "postgresql", POOL_NAME: pool_name}

    def on_query(self, event: QueryEvent) -> None:
        attributes = self._of_pool | {
            "db.namespace": event.database,
            "db.query.text": event.query,
            "server.address": event.host,
            "server.port": event.port,
        }
        if event.graph:
            attributes["agensgraph.graph"] = event.graph
        name = event.database
        if word := _FIRST_WORD.match(event.query):
            name = attributes["db.query.summary"] = word[1].upper()
        self._end(self._start(name, trace.SpanKind.CLIENT, event.seconds, attributes), event.error)

    def on_wait(self, seconds: float, error: BaseException | None) -> None:
        if error or seconds >= _SHORTEST_WAIT:
            name, attributes = "wait for a connection", {POOL_NAME: self._of_pool[POOL_NAME]}
            self._end(self._start(name, trace.SpanKind.INTERNAL, seconds, attributes), error)

    def _start(
        self, name: str, kind: trace.SpanKind, seconds: float, attributes: dict[str, Any]
    ) -> trace.Span:
        began = time_ns() - int(seconds * 1e9)
        return self._tracer.start_span(name, kind=kind, attributes=attributes, start_time=began)

    def _end(self, span: trace.Span, error: BaseException | None) -> None:
        """The error's message is left out, since the server's can quote a parameter."""
        if error:
            if sqlstate := getattr(error, "sqlstate", None):
                span.set_attribute("db.response.status_code", sqlstate)
            span.set_attribute("error.type", sqlstate or type(error).__name__)
            span.set_status(trace.StatusCode.ERROR, type(error).__name__)
        span.end()
