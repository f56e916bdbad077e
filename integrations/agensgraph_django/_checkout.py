"""A checkout is the borrow that one of Django's connections has for one owner.

| Owner                       | The borrow holds a connection                                     |
|-----------------------------|-------------------------------------------------------------------|
| A request, until its answer | Throughout                                                        |
| Then, and an executor call  | For a statement, a transaction, a cursor, or state such as a lock |
| A thread                    | The same, and for good after a statement that may have left state |
"""

from contextlib import suppress
from threading import Lock
from weakref import ref

from psycopg.pq import TransactionStatus

from agensgraph_pool.errors import GraphNotFound
from agensgraph_pool.pool import calling_line
from agensgraph_pool.scope import Phase, current_scope

from ._cursors import orm_is_running
from ._errors import graph_is_missing
from ._owners import Owner, Thread
from ._scopes import Request, deadline_of, main_alias, served_here
from ._sources import Source

_NOT_THE_CALLER = ("django.", "agensgraph_django.", "asgiref.", "contextlib")
_NOT_CARRIED = {"statement_timeout", ""}


class Checkout:
    def __init__(self, source: Source, owner: Owner) -> None:
        self.source, self.owner = source, ref(owner)
        self.request = request = owner if isinstance(owner, Request) else None
        self.asks_for_state = (
            request.phase is not Phase.OPEN if request else type(owner) is not Thread
        )
        """Whether it detaches after each operation, unless the server says that it has state."""
        self.has_own_deadline = source.alias != main_alias()
        """The core's scopes have only the main alias's."""
        if source.pool.closed:
            source.open(deadline_of(source.alias))
        scope, self.lacks_graph = current_scope(), source.lacks_graph
        self.conn = conn = source.pool.getconn(
            deadline=deadline_of(source.alias) if self.has_own_deadline else None,
            holder=request or (scope and scope.name) or calling_line(_NOT_THE_CALLER),
        )
        self.borrow, self._unreturned = conn.borrow, Lock()
        self.borrow.track_scope()
        self.borrow.keep_state(orm_is_running.get)
        if request is None:
            conn.managed = True

    @property
    def in_transaction(self) -> bool:
        return not self.conn.autocommit or not (self.conn.idle or self.conn.closed)

    @property
    def is_needed_to_the_end(self) -> bool:
        """Whether the receivers of `request_finished` would miss a role that the view has set."""
        if not (self.borrow.carried and self.request and self.asks_for_state):
            return False
        return self.request is served_here() and not (self.in_transaction or self.conn.closed)

    def serves(self, owner: Owner) -> bool:
        """A request that a test makes shares the state that the test has left on the connection."""
        if self.in_transaction or self.owner() is owner:
            return True
        return isinstance(owner, Request) and not (self.request or self.borrow.is_detached)

    # Giving the connection back.

    def detach(self) -> None:
        """Commit, and go on with the role and the settings that were in force."""
        autocommit = self.conn.autocommit
        try:
            self.conn.detach()
        finally:
            self.conn.autocommit = autocommit

    def detach_if_idle(self) -> None:
        conn, borrow = self.conn, self.borrow
        if not (borrow.may_let_go and conn.idle) or conn.closed or borrow.pool_has_closed:
            return
        # A request has its own limit, and its body is refused a setting of unknown name.
        if self.request or not (borrow.carried and borrow.carried.names.keys() & _NOT_CARRIED):
            self.detach()

    def end(self) -> None:
        """Return the connection, from any thread."""
        if self._unreturned.acquire(blocking=False):  # Of two threads, only one gets it.
            self.conn.close()  # This returns it, unless the program has, or it is a parent's.

    # While the configured graph is waiting for `migrate`.

    def look_for_graph(self) -> None:
        """Take the graph once it exists, so that a running server needs no restart."""
        if self._chosen_graph() or self.conn.info.transaction_status == TransactionStatus.INERROR:
            return
        with suppress(GraphNotFound):
            self.conn.require_graph(self.source.graph or "")
            self.borrow.fall_back_on(self.source.graph)
            if self.conn.autocommit:  # A transaction may yet roll its new graph back.
                self.lacks_graph = False
                self.source.found_graph()

    def refuse_other_graph(self) -> None:
        """Cypher must not fall to a default graph of the database or the role."""
        has_ours = self._chosen_graph() or self.conn.graph_name
        query = "SELECT current_setting('graph_path', true)"
        if not has_ours and self.conn.execute_query(query).scalar():
            raise graph_is_missing(self.source.alias, self.source.graph)

    def _chosen_graph(self) -> str | None:
        return scope.tenant(self.source.pool).graph if (scope := current_scope()) else None
