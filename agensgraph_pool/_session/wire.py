"""Batches of commands in a libpq pipeline, and the prepared statements behind them."""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from itertools import count
from operator import attrgetter
from os import dup, urandom
from threading import get_native_id
from time import monotonic

import psycopg
from msgspec import Struct
from psycopg import pq
from psycopg.abc import Buffer, PQGen
from psycopg.pq.abc import PGconn, PGresult
from psycopg.waiting import Ready, Wait

from .._policy.settings import Tenant
from .._query import Kind, Statement
from .libpq_internals import Calls, keeping_the_lock

PREPARED_MAX = 100
"""Statements that a session keeps for one tenant, unless its borrower says otherwise."""


class Execution(Struct, gc=False):
    """A statement with its parameters, and how to send it."""

    statement: Statement
    values: Sequence[Buffer | None] | None = None
    types: tuple[int, ...] = ()
    formats: Sequence[int] | None = None
    query: object = None
    """As the borrower wrote it. None for a statement of the pool's own."""
    prepare_threshold: int | None = None
    prepared_max: int | None = PREPARED_MAX
    result_format: int = 0
    takes_snapshot: bool = False
    """True of a command, such as FETCH, that does so as every query does."""
    tenant: Tenant | None = None
    """In place of the borrow's, since the server runs a cursor's query as it is read."""


_QUERY = Kind.QUERY
_FAILED = int(pq.ExecStatus.FATAL_ERROR)
_NOT_RUN = {_FAILED, int(pq.ExecStatus.PIPELINE_ABORTED)}
_status = attrgetter("status")
BAD = int(pq.ConnStatus.BAD)
_SYNC = int(pq.ExecStatus.PIPELINE_SYNC)
_READ, _READ_OR_WRITE = Wait.R, Wait.RW
_LONGEST_PREPARED = 32_768
_MOST_PREPARED = 10_000
_FULL_TENANTS = 4
"""A session keeps `prepared_max` statements for each tenant that it serves, up to so many."""

Rows = list[list[str | None]]
PlanKey = frozenset[tuple[str, str | None]]
"""The graph, role and settings that a prepared statement is for."""
_Key = tuple[bytes, tuple[int, ...], PlanKey]
_Take = Callable[[PGresult], None]


class _Prepared(Struct, gc=False):
    name: bytes
    cost: float = 0.0
    """The seconds of its first run, which planned it."""
    rank: float = 0.0
    """Its cost, above the rank of the last to be dropped before its last use. The lowest goes."""

    def time_since(self, sent_at: float, _: PGresult) -> None:
        self.cost = monotonic() - sent_at
        self.rank += self.cost


OUT_OF_STEP = (
    "the replies of the server, or of a pooler or proxy in front of it, do not match what was "
    "sent, so the connection was closed"
)


class OutOfStep(psycopg.OperationalError):
    """A reply is missing or one too many, so any result may be another command's.

    A lost or repeated row cannot be noticed, as in psycopg.
    """


def sever(pgconn: PGconn) -> None:
    """Make libpq lose the connection, so that all which follows is as after any other loss."""
    with suppress(OSError, psycopg.OperationalError):
        with socket.socket(fileno=dup(pgconn.socket)) as own:
            own.shutdown(socket.SHUT_RDWR)
        while pgconn.status != BAD:
            pgconn.consume_input()


_last_reader = [0]
"""The thread that last read from any connection."""
_edition = [b""]
"""Part of each text that this process prepares through a pooler."""


def abandon_pooled_statements() -> None:
    """A pooler keeps a stale statement for all its clients, so only another text gets past it."""
    _edition[0] = urandom(8)


class Wire:
    def __init__(self, pgconn: PGconn) -> None:
        self.pgconn = pgconn
        self.start = pgconn.enter_pipeline_mode
        self._among_threads = keeping_the_lock(pgconn)
        self._calls: Calls = pgconn
        self.unread = 0
        """Commands sent whose results have not been read."""
        self.failed_at = -1
        """Which result of the last batch was the first error."""
        self.prepares = self._may_prepare = True
        self.syncs_late = False
        """For a pooler that drops a client at a Sync in a failed transaction, error and all."""
        self._is_pooled = False
        self._own: dict[bytes, bytes] = {}
        self._prepared: dict[_Key, _Prepared] = {}
        self._synced_after: int | None = None
        self._uses: dict[tuple[bytes, tuple[int, ...]], int] = {}
        self._expected: list[tuple[int, _Take | None, Callable[[], object] | None]] = []
        self._numbers = count()
        self._floor = 0.0
        self._last_key: _Key | None = None
        """The borrower's last statement, if that was a prepared one."""

    def set_prepares(self, prepares: bool, pooled: bool = False) -> None:
        self.prepares, self._may_prepare, self._is_pooled = prepares, prepares, pooled

    def send_once(self, text: bytes, values: Sequence[bytes] | None = None) -> None:
        self.pgconn.send_query_params(text, values)
        self.unread += 1

    def ask(self, query: bytes, take: _Take) -> None:
        self.send_once(query)
        self.expect(take)

    def expect(self, take: _Take | None, if_not_run: Callable[[], object] | None = None) -> None:
        """Have the result of the command just sent given to `take`, whoever reads it."""
        self._expected.append((self.unread - 1, take, if_not_run))

    def send_own(self, text: bytes, values: Sequence[bytes] | None = None) -> None:
        """Send a command that the pool repeats, as a prepared statement."""
        if not self.prepares:
            return self.send_once(text, values)
        if not (name := self._own.get(text)):
            name = self._own[text] = self._prepare(text, (), frozenset())
            self.expect(None, partial(self._own.pop, text, None))
        self._calls.send_query_prepared(name, values)
        self.unread += 1
        return None

    def send_series(self, series: tuple[bytes, ...], values: Sequence[list[bytes] | None]) -> None:
        """Send several of the pool's commands, each with its values."""
        names = [*filter(None, map(self._own.get, series))]
        if self.prepares and len(names) == len(series):  # The usual case, with no loop in Python.
            self.unread += len([*map(self._calls.send_query_prepared, names, values)])
        else:
            for text, its_values in zip(series, values, strict=True):
                self.send_own(text, its_values)

    def send(self, execution: Execution, plan_key: PlanKey) -> int:
        """Send a borrower's statement, prepared once it is used often enough. Gives its place."""
        statement, values, formats = execution.statement, execution.values, execution.formats
        is_preparable, name = statement.kind is _QUERY and statement.may_prepare, None
        if execution.prepare_threshold is not None and self.prepares and is_preparable:
            key = (statement.text, execution.types, plan_key)
            if prepared := self._prepared.get(key) or self._prepare_if_due(key, execution):
                name, prepared.rank = prepared.name, self._floor + prepared.cost
        self._last_key = key if name else None
        if name:
            self.pgconn.send_query_prepared(name, values, formats, execution.result_format)
        else:
            self.pgconn.send_query_params(
                statement.text, values, execution.types, formats, execution.result_format
            )
        self.unread += 1
        return self.unread - 1

    def _prepare_if_due(self, key: _Key, execution: Execution) -> _Prepared | None:
        threshold, most = execution.prepare_threshold or 0, execution.prepared_max
        most = _MOST_PREPARED if most is None else most
        if execution.statement.cypher:
            # Planning is most of its cost. With no parameters, its text may never come again.
            threshold = min(threshold, 0 if execution.values else 1)
        elif self._is_pooled:
            return None  # A change of its columns would fail it for every client of the pooler.
        if len(key[0]) > _LONGEST_PREPARED or most < 1:
            return None
        uses = self._uses[key[:2]] = self._uses.pop(key[:2], 0) + 1
        if len(self._uses) > most:
            del self._uses[next(iter(self._uses))]
        if uses <= threshold:
            return None
        cache = self._prepared
        if len(cache) >= most:
            most *= min(len({key[2], *(each for *_, each in cache)}), _FULL_TENANTS)
        while len(cache) >= most:
            dropped = cache.pop(min(cache, key=lambda it: cache[it].rank))
            self._close_prepared(dropped.name)
            self._floor = dropped.rank
        prepared = cache[key] = _Prepared(self._prepare(*key))
        self.expect(partial(prepared.time_since, monotonic()), partial(cache.pop, key, None))
        return prepared

    def _prepare(self, text: bytes, types: tuple[int, ...], plan_key: PlanKey) -> bytes:
        name = b"_agp%d" % next(self._numbers)
        if self._is_pooled:
            # The pooler shares statements by their text. If it stops, names must not collide.
            meaning = repr((text, types, sorted(plan_key, key=repr), _edition)).encode()
            tag = blake2b(meaning, digest_size=16).hexdigest().encode()
            name, text = name + tag, text + b"\n-- " + tag
        self.pgconn.send_prepare(name, text, types)
        self.unread += 1
        return name

    def send_named(self, name: bytes, text: bytes) -> None:
        """Prepare a statement, run it and close it."""
        self.pgconn.send_prepare(name, text)
        self.pgconn.send_query_prepared(name, None)
        self.unread += 2
        self._close_prepared(name)

    def _close_prepared(self, name: bytes) -> None:
        self.pgconn.send_close_prepared(name)
        self.unread += 1

    def close_portal(self, name: bytes) -> None:
        """Unlike CLOSE, this is no error when a rollback has already taken the cursor."""
        self.pgconn.send_close_portal(name)
        self.unread += 1

    def forget_prepared(self) -> None:
        self._own.clear()
        self._prepared.clear()

    def forget_inferred_types(self) -> None:
        """A parameter keeps the type that was first inferred, though its column's may change.

        So the last statement is prepared anew. Its old forms stay until they are dropped as usual.
        """
        if (last := self._last_key) and 0 in last[1]:
            abandon_pooled_statements()
            for key in [it for it in self._prepared if it[:2] == last[:2]]:
                old = self._prepared.pop(key)
                self._prepared[old.name, (), key[2]] = _Prepared(old.name, rank=self._floor)

    def deallocate_all(self) -> None:
        self.forget_prepared()
        self.send_once(b"DEALLOCATE ALL")
        self.prepares = self._may_prepare

    def sync(self) -> None:
        """End the batch. What is sent from now on belongs to the next."""
        self.pgconn.pipeline_sync()
        self._synced_after = self.unread

    def read(self) -> PQGen[list[PGresult]]:
        """Give one result for each command of the batch. The server skips those after an error."""
        pgconn, reader = self.pgconn, get_native_id()
        self._calls = pgconn if reader == _last_reader[0] else self._among_threads
        _last_reader[0] = reader
        is_busy, get_result = self._calls.is_busy, pgconn.get_result
        results: list[PGresult] = []
        try:
            if is_late := self.syncs_late and self.unread and self._synced_after is None:
                pgconn.send_flush_request()
            elif self._synced_after is None:
                pgconn.pipeline_sync()
            while pgconn.flush():
                if (yield _READ_OR_WRITE) & Ready.R:
                    pgconn.consume_input()
            count = self.unread if self._synced_after is None else self._synced_after
            # The hottest loop of a borrow, so errors are looked for afterwards.
            for _ in range(count):
                while is_busy():
                    yield _READ
                if (result := get_result()) is None:
                    raise OutOfStep
                results.append(result)
                # libpq ends each command with None. While it is busy it would wait, with the GIL.
                if is_busy() or get_result():
                    raise OutOfStep
            if is_late:
                pgconn.pipeline_sync()
            while True:
                while is_busy():
                    yield _READ
                if (result := get_result()) and result.status == _SYNC:
                    break
                # The commit that a Sync makes can fail too.
                if not result or result.status != _FAILED or is_busy() or get_result():
                    raise OutOfStep
                results.append(result)
            self.failed_at = -1
            if not _NOT_RUN.isdisjoint(map(_status, results)):
                self._check_failure(results)
        except psycopg.OperationalError as error:
            if isinstance(error, OutOfStep) and pgconn.status != BAD:
                sever(pgconn)
                raise psycopg.OperationalError(OUT_OF_STEP) from None
            # The server's last words say more than "the connection was lost".
            if self._find_failure(results) >= 0:
                return results
            if isinstance(error, OutOfStep):
                raise psycopg.OperationalError("the connection to the server was lost") from None
            raise
        self.unread -= count
        self._synced_after = None
        if not self.unread:
            pgconn.exit_pipeline_mode()
        if self._expected:
            self._hand_out(results, count)
        return results

    def _check_failure(self, results: list[PGresult]) -> None:
        """An error with no SQLSTATE is libpq's own: it could not make sense of a reply."""
        place = self._find_failure(results)
        has_code = place >= 0 and results[place].error_field(pq.DiagnosticField.SQLSTATE)
        if not has_code and self.pgconn.status != BAD:
            raise OutOfStep

    def _find_failure(self, results: list[PGresult]) -> int:
        failures = (n for n, result in enumerate(results) if result.status == _FAILED)
        self.failed_at = next(failures, -1)
        return self.failed_at

    def _hand_out(self, results: list[PGresult], count: int) -> None:
        expected, self._expected = self._expected, []
        for place, take, if_not_run in expected:
            if place >= count:
                self._expected.append((place - count, take, if_not_run))
            elif 0 <= self.failed_at <= place:
                if if_not_run:
                    if_not_run()
            elif take:
                take(results[place])


def rows_of(result: PGresult) -> Rows:
    cells = (
        [result.get_value(row, column) for column in range(result.nfields)]
        for row in range(result.ntuples)
    )
    return [[None if it is None else it.decode(errors="replace") for it in row] for row in cells]


def first_row(result: PGresult) -> list[str]:
    return [cell or "" for row in rows_of(result)[:1] for cell in row]
