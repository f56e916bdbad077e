"""Batches of commands in a libpq pipeline, and the prepared statements behind them."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import psycopg
from psycopg import pq
from psycopg.abc import PQGen
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Ready, Wait

Arguments = tuple[Sequence[Any] | None, tuple[int, ...], Sequence[int] | None]
"""Values, type oids and formats."""

NO_ARGUMENTS: Arguments = (None, (), None)

_FAILED = int(pq.ExecStatus.FATAL_ERROR)
_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
_READ, _READ_OR_WRITE = Wait.R, Wait.RW
_LONGEST_PREPARED = 32_768
_MOST_PREPARED = 10_000

_Key = bytes | tuple[bytes, tuple[int, ...]]


class Wire:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.unread = 0
        """Commands sent whose results have not been read."""
        self.synced = False
        """Whether a Sync follows them."""
        self.failed_at = -1
        """Which result of the last batch was the first error."""
        self.prepares = True
        self.syncs_late = False
        """For a pooler that drops a client at a Sync in a failed transaction, error and all."""
        self._own: dict[_Key, bytes] = {}
        self._prepared: dict[_Key, bytes] = {}
        self._uses: dict[_Key, int] = {}
        self._unconfirmed: list[tuple[int, _Key]] = []
        self._numbers = count()

    def start(self) -> None:
        self.pgconn.enter_pipeline_mode()

    def send_once(self, text: bytes, values: Sequence[bytes] | None = None) -> None:
        self.pgconn.send_query_params(text, values)
        self.unread += 1

    def send_own(self, commands: Sequence[bytes], values: Sequence[bytes] | None = None) -> None:
        """Send commands that the pool repeats, as prepared statements."""
        own, send = self._own, self.pgconn.send_query_prepared
        for text in commands:
            if not self.prepares:
                self.send_once(text, values)
                continue
            send(own.get(text) or self._prepare(own, text, text, ()), values)
            self.unread += 1

    def send(
        self,
        text: bytes,
        arguments: Arguments,
        result_format: int,
        threshold: int | None,
        most: int | None,
    ) -> int:
        """Send a borrower's statement, prepared once used `threshold` times. Gives its place."""
        values, types, formats = arguments
        name = None
        if threshold is not None and self.prepares:
            key = (text, types)
            name = self._prepared.get(key) or self._prepare_if_due(
                key, threshold, _MOST_PREPARED if most is None else most
            )
        if name:
            self.pgconn.send_query_prepared(name, values, formats, result_format)
        else:
            self.pgconn.send_query_params(text, values, types, formats, result_format)
        self.unread += 1
        return self.unread - 1

    def _prepare_if_due(
        self, key: tuple[bytes, tuple[int, ...]], threshold: int, most: int
    ) -> bytes | None:
        if len(key[0]) > _LONGEST_PREPARED or most < 1:
            return None
        uses = self._uses.pop(key, 0)
        if uses < threshold:
            self._uses[key] = uses + 1
            if len(self._uses) > most:
                del self._uses[next(iter(self._uses))]
            return None
        if len(self._prepared) >= most:
            self.pgconn.send_close_prepared(self._prepared.pop(next(iter(self._prepared))))
            self.unread += 1
        return self._prepare(self._prepared, key, *key)

    def _prepare(
        self, cache: dict[_Key, bytes], key: _Key, text: bytes, types: tuple[int, ...]
    ) -> bytes:
        name = cache[key] = b"_agp%d" % next(self._numbers)
        self.pgconn.send_prepare(name, text, types)
        self._unconfirmed.append((self.unread, key))
        self.unread += 1
        return name

    def close_portal(self, name: bytes) -> None:
        """Unlike CLOSE, this is no error when a rollback has already taken the cursor."""
        self.pgconn.send_close_portal(name)
        self.unread += 1

    def deallocate_all(self) -> None:
        self._own.clear()
        self._prepared.clear()
        self.send_once(b"DEALLOCATE ALL")

    def sync(self) -> None:
        self.pgconn.pipeline_sync()
        self.synced = True

    def read(self) -> PQGen[list[PGresult]]:
        """End the batch, and give one result for each command. The server skips after an error."""
        pgconn = self.pgconn
        is_busy, get_result = pgconn.is_busy, pgconn.get_result
        results: list[PGresult] = []
        self.failed_at = -1
        waits_to_sync = self.syncs_late and self.unread and not self.synced
        if waits_to_sync:
            pgconn.send_flush_request()
        elif not self.synced:
            pgconn.pipeline_sync()
        try:
            while pgconn.flush():
                if (yield _READ_OR_WRITE) & Ready.R:
                    pgconn.consume_input()
            while True:
                while is_busy():
                    yield _READ
                    if is_busy():
                        pgconn.consume_input()
                if (result := get_result()) is None:
                    raise psycopg.OperationalError("the connection to the server was lost")
                if (status := result.status) == _SYNC:
                    break
                if status == _FAILED and self.failed_at < 0:
                    self.failed_at = len(results)
                results.append(result)
                get_result()  # libpq ends each command with None
                if waits_to_sync and (status == _FAILED or len(results) == self.unread):
                    waits_to_sync = False
                    pgconn.pipeline_sync()
        except psycopg.OperationalError:
            # The server's last words say more than "the connection was lost".
            if self.failed_at < 0:
                raise
            return results
        pgconn.exit_pipeline_mode()
        self.unread, self.synced = 0, False
        if self._unconfirmed:
            self._confirm()
        return results

    def _confirm(self) -> None:
        for place, key in self._unconfirmed:
            if 0 <= self.failed_at <= place:
                (self._own if isinstance(key, bytes) else self._prepared).pop(key, None)
        self._unconfirmed.clear()
