"""Two parts of psycopg that must know about the pool."""

from collections.abc import Sequence
from typing import Any

import psycopg
from psycopg import pq
from psycopg._preparing import Prepare, PrepareManager
from psycopg.pq.abc import PGconn


class BorrowInfo(psycopg.ConnectionInfo):
    """libpq calls a connection busy while a reset's replies are unread. The borrower's is not."""

    def __init__(self, pgconn: PGconn, status: int, in_pipeline: bool) -> None:
        super().__init__(pgconn)
        self._status, self._in_pipeline = status, in_pipeline

    @property
    def transaction_status(self) -> pq.TransactionStatus:
        if self._in_pipeline or self.pgconn.status == pq.ConnStatus.BAD:
            return super().transaction_status
        return pq.TransactionStatus(self._status)

    @property
    def pipeline_status(self) -> pq.PipelineStatus:
        return super().pipeline_status if self._in_pipeline else pq.PipelineStatus.OFF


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
