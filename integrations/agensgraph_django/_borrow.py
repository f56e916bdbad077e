"""One borrow by one of Django's connections.

A request's holds its connection until the response. From then on, and outside a request, it is
detached: it holds one only for a statement, a transaction, a cursor, or state such as a lock.
"""

import os
from contextlib import suppress
from weakref import ref

from psycopg.pq import TransactionStatus

from agensgraph_pool import Connection
from agensgraph_pool.errors import GraphNotFound
from agensgraph_pool.pool import calling_line
from agensgraph_pool.scope import Phase, current_scope

from ._cursors import orm_is_running
from ._errors import graph_is_missing
from ._scopes import Request, deadline_of, main_alias, served_here
from ._sources import Source
from ._threads import Job, Owner

_NOT_THE_CALLER = ("django.", "agensgraph_django.", "asgiref.", "contextlib")
_NOT_CARRIED = {"statement_timeout", ""}
_STREAMING = Phase.STREAMING


class Borrow:
    def __init__(self, source: Source, owner: Owner) -> None:
        self.source, self.owner, self.process = source, ref(owner), os.getpid()
        self.request = request = owner if isinstance(owner, Request) else None
        self._is_jobs = isinstance(owner, Job)
        self.has_own_deadline = source.alias != main_alias()
        """The core follows the main alias's."""
        scope = current_scope()
        if source.pool.closed:
            source.open(deadline_of(source.alias))
        follows = scope is request and not self.has_own_deadline
        self.conn: Connection = source.pool.getconn(
            deadline=None if follows else deadline_of(source.alias),
            holder=request or (scope and scope.name) or calling_line(_NOT_THE_CALLER),
        )
        self._unreturned = [self.conn]
        borrow = self.conn.borrow
        borrow.follow_scope()
        borrow.keep_state(orm_is_running.get)
        self.lacks_graph = source.lacks_graph
        if source.found_graph_late:
            borrow.fall_back_on(source.graph)
        if request is None:
            self.conn.managed = True

    @property
    def in_transaction(self) -> bool:
        conn = self.conn
        return not conn.autocommit or not (conn.idle or conn.closed)

    @property
    def is_over(self) -> bool:
        """Whether the next query needs another, since this one or its pool has been closed."""
        borrow = self.conn.borrow
        return not self._unreturned or (borrow.is_detached and borrow.pool_has_closed)

    @property
    def is_needed_to_the_end(self) -> bool:
        """Whether the receivers of `request_finished` would miss a role that the view has set."""
        request, conn = self.request, self.conn
        if not (conn.borrow.carried and request and request.phase is _STREAMING):
            return False
        return request is served_here() and not (self.in_transaction or conn.closed)

    def serves(self, owner: Owner) -> bool:
        """A request that a test makes shares the state that the test has left on the connection."""
        if self.in_transaction:
            return True
        return isinstance(owner, Request) and not (self.request or self.conn.borrow.is_detached)

    # Giving the connection back.

    def detach(self) -> None:
        """Commit, and go on with the role and the settings that were in force."""
        conn, autocommit = self.conn, self.conn.autocommit
        try:
            conn.detach()
        finally:
            conn.autocommit = autocommit

    def detach_if_idle(self) -> None:
        conn, borrow = self.conn, self.conn.borrow
        if not (borrow.may_let_go and conn.idle) or conn.closed or borrow.pool_has_closed:
            return
        # These cannot be carried. A request has its deadline, and its body is refused the unknown.
        if self.request or not (borrow.carried and borrow.carried.names.keys() & _NOT_CARRIED):
            self.detach()

    def after_operation(self) -> None:
        """A stream or a job asks the server for state. A thread keeps what may have some."""
        request = self.request
        if (request.phase is _STREAMING if request else self._is_jobs) and self.conn.autocommit:
            self.detach_if_idle()

    def end(self) -> None:
        """From any thread."""
        try:
            conn = self._unreturned.pop()  # Of two threads, only one gets it.
        except IndexError:
            return
        if self.process == os.getpid():  # After a fork the socket is still the parent's.
            conn.close()  # Which returns it, unless the program has done that itself.

    # Graphs.

    def look_for_graph(self) -> None:
        """The configured graph is waiting for `migrate`, which needs no restart of the server."""
        if self._chosen_graph() or self.conn.info.transaction_status == TransactionStatus.INERROR:
            return
        with suppress(GraphNotFound):
            self.conn.require_graph(graph := self.source.options.graph or "")
            self.conn.borrow.fall_back_on(graph)
            self.lacks_graph = False
            if self.conn.autocommit:  # A transaction may yet roll its new graph back.
                self.source.found_graph()

    def refuse_other_graph(self) -> None:
        """While ours is missing, Cypher must not fall to a default of the database or the role."""
        query = "SELECT current_setting('graph_path', true)"
        if not self._chosen_graph() and self.conn.execute_query(query).records[0][0]:
            raise graph_is_missing(self.source.alias, self.source.options.graph)

    def _chosen_graph(self) -> str | None:
        return scope.tenant(self.source.pool).graph if (scope := current_scope()) else None
