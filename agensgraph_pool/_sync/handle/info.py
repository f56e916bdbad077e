# Generated from _async/handle/info.py by `make sync`. Edit that file, not this one.
"""`conn.info`, as the borrower's own connection would show it."""

from typing import Any

import psycopg
from psycopg import pq

from ..._psycopg_internals import PGconnAtRest
from ..._session.transaction import IDLE
from ..borrowing.borrow import Borrow


class BorrowInfo(psycopg.ConnectionInfo):
    """libpq calls a connection busy while a reset's replies are unread. The borrower's is not."""

    def __init__(self, borrow: Borrow) -> None:
        self._borrow = borrow

    @property
    def pgconn(self) -> Any:  # type: ignore[override]
        borrow = self._borrow
        if borrow.backend is None and not borrow.closed:
            return PGconnAtRest(borrow.pgconn, borrow.reports)
        return borrow.pgconn  # Looked up each time, so that `info` dies with the handle.

    @property
    def transaction_status(self) -> pq.TransactionStatus:
        borrow = self._borrow
        if self.pgconn.status == pq.ConnStatus.BAD:
            return pq.TransactionStatus.UNKNOWN
        if borrow.sync_pipeline and super().transaction_status == pq.TransactionStatus.ACTIVE:
            return pq.TransactionStatus.ACTIVE
        if borrow.status == IDLE and borrow.transaction.depth:  # Its BEGIN has yet to be sent.
            return pq.TransactionStatus.INTRANS
        if borrow.transaction.is_for_stream:
            return pq.TransactionStatus.IDLE
        return pq.TransactionStatus(borrow.status)

    @property
    def error_message(self) -> str:
        borrow = self._borrow
        return borrow.error_message or (super().error_message if borrow.broken else "")

    @property
    def pipeline_status(self) -> pq.PipelineStatus:
        return super().pipeline_status if self._borrow.sync_pipeline else pq.PipelineStatus.OFF
