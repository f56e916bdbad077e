"""The errors that the pool raises. Those of the server stay psycopg's own."""

import psycopg
from psycopg_pool import PoolClosed, PoolTimeout, TooManyRequests

__all__ = [
    "BorrowTimeout",
    "CommitTimeout",
    "CommitUnknown",
    "ConfigurationError",
    "DeadlineExceeded",
    "GraphNotFound",
    "MultipleResultsFound",
    "NoResultFound",
    "Overloaded",
    "ParameterError",
    "PoolClosed",
    "PoolTimeout",
    "PoolerLimit",
    "ReleasedConnection",
    "TenantError",
    "TooManyRequests",
    "TransactionAborted",
    "UnsafeStatement",
]


class ReleasedConnection(psycopg.InterfaceError, ValueError):
    """A handle, or something made from it, was used after its borrow ended."""

    def __init__(
        self,
        message: str = "this connection has gone back to the pool. Borrow one with "
        "`pool.connection()` for each piece of work, and keep nothing of it past the block",
    ) -> None:
        super().__init__(message)


class DeadlineExceeded(psycopg.OperationalError, TimeoutError):
    """The borrow's budget ran out."""


class BorrowTimeout(PoolTimeout, DeadlineExceeded):
    """The budget ran out before a connection was lent."""


class Overloaded(PoolTimeout, TooManyRequests):
    """The queue is too long for this borrow to be served within its budget."""


class CommitUnknown(psycopg.OperationalError):
    """A commit was sent and no answer came: the work may or may not be stored."""


class CommitTimeout(CommitUnknown, DeadlineExceeded):
    """The budget ran out while a commit was unanswered."""


class TransactionAborted(psycopg.errors.InFailedSqlTransaction):
    """A commit was asked of a transaction that an earlier error had aborted."""

    def __init__(
        self,
        message: str = "nothing was committed: an earlier error aborted this transaction and was "
        "swallowed. Let it propagate, or put the statement in its own `conn.transaction()`",
    ) -> None:
        super().__init__(message)


class GraphNotFound(psycopg.OperationalError):
    """The graph does not exist, or the server is not AgensGraph."""

    @classmethod
    def named(cls, graph: str, *, on_agensgraph: bool = True) -> "GraphNotFound":
        if on_agensgraph:
            return cls(f"graph {graph!r} does not exist: check its name, or run CREATE GRAPH first")
        return cls(
            f"graph {graph!r} was asked of plain PostgreSQL, which has no graphs: connect to an "
            "AgensGraph server, or leave out graph="
        )


class ConfigurationError(psycopg.OperationalError):
    """A new connection could not be set up: `conninfo`, `kwargs` or `configure=` failed."""


class PoolerLimit(psycopg.NotSupportedError):
    """The mode of the pooler in front of the server cannot support what was asked."""


class ParameterError(psycopg.DataError, ValueError):
    """A parameter was refused before anything was sent."""


class NoResultFound(psycopg.DataError, LookupError):
    """`one()` found no row."""


class MultipleResultsFound(psycopg.DataError, LookupError):
    """`one()` found more than one row."""


class TenantError(psycopg.ProgrammingError):
    """A borrow, a statement or a commit was refused, since it might be for the wrong tenant."""


class UnsafeStatement(psycopg.ProgrammingError):
    """A statement that would harm the server or its data was refused before it was sent."""
