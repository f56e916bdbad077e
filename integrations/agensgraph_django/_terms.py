"""The deadline and the graph that one of Django's connections works under."""

import sys
from math import inf
from typing import TYPE_CHECKING

from django.core import mail
from psycopg.pq import TransactionStatus

from agensgraph_pool import Deadline
from agensgraph_pool.errors import GraphNotFound

from ._errors import graph_is_missing
from ._requests import Request
from ._sources import Source
from ._threads import locals_of

if TYPE_CHECKING:
    from .base import DatabaseWrapper

_UNLIMITED = Deadline(None)


def under_test() -> bool:
    return hasattr(mail, "outbox") or "pytest_django" in sys.modules


class Terms:
    """They last to the end of the request, or outside one until the connection is closed."""

    request: Request | None = None
    deadline = _UNLIMITED
    graph: str | None = None
    """None stands for the configured one."""
    graph_is_due = False
    """Whether the borrow has yet to be put on its graph."""
    _was_on_another = False
    _followed: str | None = None

    def __init__(self, wrapper: "DatabaseWrapper") -> None:
        self._wrapper = wrapper
        self.before_tests: dict[object, tuple[Deadline, str | None]] = {}
        """For the `atomic()` of each running test or test class, the terms that it began with."""

    def keep_to_test(self) -> None:
        """A TestCase holds one connection for all its tests, so its end must be looked for."""
        if self.request is None and under_test():
            blocks = reversed(self._wrapper.atomic_blocks)
            test = next((it for it in blocks if getattr(it, "_from_testcase", False)), None)
            self.before_tests.setdefault(test, (self.deadline, self.graph))

    def leave_ended_tests(self) -> None:
        for test in reversed([*self.before_tests]):
            if test is not None and test not in self._wrapper.atomic_blocks:
                deadline, graph = self.before_tests.pop(test)
                self.set_deadline(deadline)
                self.restore_graph(graph)
        if self.deadline.total < inf and locals_of("TransactionTestCase._post_teardown"):
            self.set_deadline(_UNLIMITED)  # Or cleaning up would fail, and the next test with it.

    def join(self, request: Request, seconds: float | None) -> None:
        """A test's borrow is older than its requests, and gets its own terms back after each."""
        conn = self._wrapper.connection
        self._before = (conn, self.deadline, self.graph)
        self.request, self.deadline = request, request.deadline(seconds)
        request.members.append(self)
        self.apply_deadline()

    def follow(self, request: Request | None) -> None:
        """A job that a request runs in another thread works on the request's graph."""
        graph = request.graphs.get(self._wrapper.alias) if request else None
        if graph != self._followed:
            self._followed = graph
            self.restore_graph(graph)

    def leave(self) -> None:
        conn, deadline, graph = self._before
        self.request, wrapper = None, self._wrapper
        if wrapper.connection is not None and wrapper.connection is not conn:
            wrapper.close_if_idle()
        self.set_deadline(deadline)
        self.restore_graph(graph)

    def closed(self) -> None:
        if self.request is None:
            self.deadline, self.graph, self._followed = _UNLIMITED, None, None

    @property
    def _statement_budget(self) -> float | None:
        streams = self.request is not None and self.request.streams
        return self.deadline.total if streams and self.deadline.total < inf else None

    def deadline_to_borrow(self) -> Deadline:
        return Deadline(budget) if (budget := self._statement_budget) else self.deadline

    def set_deadline(self, deadline: Deadline) -> None:
        self.deadline = deadline
        self.apply_deadline()

    def apply_deadline(self) -> None:
        if (conn := self._wrapper.connection) is not None:
            conn.deadline, conn.statement_budget = self.deadline, self._statement_budget

    def note_graph(self, graph: str | None, is_due: bool) -> None:
        self.graph, self.graph_is_due = graph, is_due
        if self.request is not None:
            self.request.graphs[self._wrapper.alias] = graph

    def restore_graph(self, graph: str | None) -> None:
        """Asks the server nothing yet, since the transaction or the deadline may have failed."""
        if graph != self.graph:
            self.note_graph(graph, is_due=True)
            self._was_on_another = True

    def begin_borrow(self, source: Source) -> None:
        self.graph_is_due = self._was_on_another = False
        if self._statement_budget:
            self.apply_deadline()
        if source.lacks_graph and not self.graph:
            self.graph_is_due = True
            self.settle_graph(source)

    def settle_graph(self, source: Source) -> None:
        """Put the borrow on its graph. The configured one may still be waiting for `migrate`."""
        wrapper, conn = self._wrapper, self._wrapper.connection
        if conn.info.transaction_status == TransactionStatus.INERROR:
            return
        try:
            conn.graph(self.graph or source.options.graph)
        except GraphNotFound:
            if self.graph:
                raise
            if self._was_on_another:
                conn.graph(None)
            return
        self.graph_is_due = self._was_on_another = False
        if self.graph is None and wrapper.autocommit:
            source.found_graph()

    def refuse_other_graph(self) -> None:
        """While ours is missing, Cypher must not fall to a default of the database or the role."""
        conn = self._wrapper.connection
        if conn.execute_query("SELECT current_setting('graph_path', true)").records[0][0]:
            raise graph_is_missing(self._wrapper)
