"""Two parts of psycopg that must know about the pool."""

from collections.abc import Sequence
from typing import Any, Protocol

import psycopg
from psycopg import pq
from psycopg._preparing import Prepare, PrepareManager
from psycopg.pq.abc import PGconn


class _Handle(Protocol):
    pgconn: PGconn
    _pipeline: Any

    @property
    def _status(self) -> int: ...


class BorrowInfo(psycopg.ConnectionInfo):
    """libpq calls a connection busy while a reset's replies are unread. The borrower's is not."""

    def __init__(self, handle: _Handle) -> None:
        self._handle = handle

    @property
    def pgconn(self) -> PGconn:  # type: ignore[override]
        return self._handle.pgconn  # So that it too is dead once the handle is.

    @property
    def transaction_status(self) -> pq.TransactionStatus:
        if self._handle._pipeline or self.pgconn.status == pq.ConnStatus.BAD:
            return super().transaction_status
        return pq.TransactionStatus(self._handle._status)

    @property
    def pipeline_status(self) -> pq.PipelineStatus:
        return super().pipeline_status if self._handle._pipeline else pq.PipelineStatus.OFF


class UnnamedStatements(PrepareManager):
    """Lets executemany() parse once, as the unnamed statement, which leaves nothing behind."""

    _parsed: object = None

    def forget(self) -> None:
        self._parsed = None

    def get(self, query: Any, prepare: bool | None = None) -> tuple[Prepare, bytes]:
        if not prepare:
            return Prepare.NO, b""
        parsed, self._parsed = self._parsed, self.key(query)
        return Prepare.YES if parsed == self._parsed else Prepare.SHOULD, b""

    def maybe_add_to_cache(self, query: Any, prep: Prepare, name: bytes) -> None:
        return None

    def validate(self, key: Any, prep: Prepare, name: bytes, results: Sequence[Any]) -> None:
        return None
