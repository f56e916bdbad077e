"""Every private name of psycopg that the pool uses, checked at import.

Each borrow gets a new psycopg connection object over a lent libpq connection, so client-side
changes die with it. psycopg does all its I/O through that object's `lock` and `wait`, and the
classes here point its other private state at the borrow.
"""

import dis
import inspect
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial, wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias
from weakref import ref

import psycopg
from psycopg import pq
from psycopg._connection_base import BaseConnection
from psycopg._cursor_base import BaseCursor
from psycopg._pipeline_base import BasePipeline
from psycopg._preparing import Prepare, PrepareManager
from psycopg._queries import PostgresClientQuery, PostgresQuery
from psycopg._server_cursor_base import ServerCursorMixin
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import AdaptersMap, PyFormat, Transformer
from psycopg.pq.abc import PGconn, PGresult
from psycopg.rows import tuple_row
from psycopg.types.string import StrDumperUnknown

from ._policy.settings import Tenant
from ._query import Statement, check_literals, check_sent
from ._runtime import handshakes
from ._session.dates import reading_under
from ._session.failures import WRITABLE_CHECK
from ._session.wire import PREPARED_MAX

if TYPE_CHECKING:
    from ._async.borrowing.borrow import AsyncBorrow
    from ._async.handle.bridge import AsyncBridge
    from ._async.handle.connection import AsyncConnection
    from ._async.handle.cursor import AsyncPlainCursor
    from ._sync.borrowing.borrow import Borrow
    from ._sync.handle.bridge import Bridge
    from ._sync.handle.connection import Connection
    from ._sync.handle.cursor import PlainCursor

Handle: TypeAlias = "AsyncConnection | Connection"
Cursor: TypeAlias = "AsyncPlainCursor | PlainCursor"

# For each class, the private methods that we call or override, and the attributes that it sets.
_NEEDED: dict[Any, str] = {
    BaseConnection: """_start_query _exec_command _check_connection_ok _check_intrans_gen
        _should_cancel _get_tx_start_command _notice_handler _notify_handler _set_autocommit_gen
        _set_isolation_level_gen _set_read_only_gen _set_deferrable_gen _autocommit _adapters
        _notice_handlers _notify_handlers _num_transactions _closed _prepared _tpc _pipeline
        _notifies_backlog _isolation_level _read_only _deferrable _begin_statement""",
    psycopg.Connection: "_pool",
    psycopg.AsyncConnection: "_pool",
    BaseCursor: """_convert_query _check_result_for_fetch _stream_send_gen _start_copy_gen _reset
        _set_results _close _conn _pgconn _closed _last_query _query _tx _statusmessage""",
    ServerCursorMixin: "_declare_gen _fetch_gen _scroll_gen",
    BasePipeline: "_sync_gen _enqueue_sync _process_results",
    AdaptersMap: "_get_optimised",
    PrepareManager: "get key maybe_add_to_cache validate",
    PostgresQuery: "dump query params types formats",
    psycopg._cursor_base: "fetch",
    psycopg.errors: "_WaitTimeout",
    pq.PGconn: "_encoding",
}


def _names_of(owner: Any) -> set[str]:
    """Its attributes, and those that its methods set on instances, or look for by name."""
    methods = filter(inspect.isfunction, vars(owner).values())
    steps = (step for method in methods for step in dis.get_instructions(method))
    names = {step.argval for step in steps if step.opname in ("STORE_ATTR", "LOAD_CONST")}
    return {*dir(owner), *(name for name in names if isinstance(name, str))}


def missing_names() -> list[str]:
    """A renamed method would silently lose our override, and with it a promise."""
    return [
        f"{owner.__name__}.{name}"
        for owner, needed in _NEEDED.items()
        for name in sorted(set(needed.split()) - _names_of(owner))
    ]


if missing := missing_names():
    raise ImportError(
        f"psycopg {psycopg.__version__} lacks {', '.join(missing)}, which agensgraph-pool needs: "
        "install a psycopg from 3.3.11 to below 3.4, or a later agensgraph-pool"
    )

if not psycopg.capabilities.has_cancel_safe():
    raise ImportError(
        "agensgraph-pool needs libpq 17 or later to cancel a statement, and psycopg has libpq "
        f"{min(pq.version(), pq.__build_version__) // 10000}: install psycopg[binary], which "
        "brings its own, in place of psycopg[c]"
    )

WaitTimeout = psycopg.errors._WaitTimeout


# Connecting.


def forward_messages(pgconn: PGconn, find_handle: Callable[[], object]) -> None:
    """Send notices and notifications to whichever handle has the connection."""
    pgconn.notice_handler = partial(BaseConnection._notice_handler, find_handle)  # type: ignore[arg-type]
    pgconn.notify_handler = partial(BaseConnection._notify_handler, find_handle)  # type: ignore[arg-type]


# Adapters.

_stock_optimised = AdaptersMap._get_optimised


def _optimised(adapter: type) -> type:
    """psycopg remembers for good each class that it is asked about, though only its own have twins
    in C. The official driver and pgvector make new classes for each handle that they set up."""
    return _stock_optimised(adapter) if adapter.__module__.startswith("psycopg.") else adapter


AdaptersMap._get_optimised = staticmethod(_optimised)  # type: ignore[method-assign,assignment]


# The connection.


class _UnnamedStatements(PrepareManager):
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


def _of_transaction(name: str) -> Any:
    return property(
        attrgetter(f"borrow.transaction.{name}"),
        lambda conn, value: setattr(conn.borrow.transaction, name, value),
    )


class ConnectionOverrides:
    """Class attributes stand in for psycopg's __init__, which would cost as much as a borrow."""

    borrow: "AsyncBorrow | Borrow"
    lock: "AsyncBridge | Bridge"
    prepare_threshold: int | None = 5
    prepared_max: int | None = PREPARED_MAX
    row_factory: Any = staticmethod(tuple_row)

    _pool: Any = True  # Keeps psycopg's `with conn:` from closing it.
    _pipeline: Any = None
    _isolation_level: Any = None
    _read_only: bool | None = None
    _deferrable: bool | None = None
    _begin_statement = b""

    pgconn: Any = property(attrgetter("borrow.pgconn"))
    _num_transactions = _of_transaction("depth")
    _autocommit = _of_transaction("autocommit")
    _tpc = _of_transaction("two_phase")

    def __init__(self, *_: object, **__: object) -> None:
        """Stops the __init__ of a `connection_class` from reaching psycopg's."""

    # Nothing to do, and no call into Python: the backend's finalizer reclaims a dropped borrow.
    __del__: Any = type(None)

    @cached_property
    def adapters(self) -> AdaptersMap:
        return AdaptersMap(self.borrow.client.adapters)

    _notice_handlers: Any = cached_property(lambda _: [])
    _notify_handlers: Any = cached_property(lambda _: [])
    _notifies_backlog: Any = cached_property(lambda _: deque())
    _prepared: Any = cached_property(lambda _: _UnnamedStatements())

    def _check_connection_ok(self) -> None:
        self.borrow.check_usable()

    def _should_cancel(self) -> bool:
        return bool(self.borrow.is_running and super()._should_cancel())  # type: ignore[misc]

    def cancel(self) -> None:
        if self._should_cancel():
            handshakes.cancel(self.pgconn)

    def _check_intrans_gen(self, attribute: str) -> PQGen[None]:
        self.borrow.check_between_transactions(attribute)
        yield from ()

    def _start_query(self, tenant: Tenant | None = None) -> PQGen[None]:
        """psycopg calls this before each statement that it sends by itself."""
        self._prepared.forget()
        commands, begins = self.lock.preamble(tenant)
        for command in commands:
            yield from self._exec_command(command)  # type: ignore[attr-defined]
        if begins and self._pipeline:
            yield from self._pipeline._sync_gen()


def set_characteristic(conn: Handle, name: str, value: object) -> None:
    """Set isolation_level, read_only or deferrable, which needs no I/O."""
    next(getattr(conn, f"_set_{name}_gen")(value), None)
    conn.borrow.transaction.begin = conn._get_tx_start_command()


_SYNC: Any = object()


class PipelineOverrides(BasePipeline):
    """A Sync whose commit fails has two results. psycopg expects one, and would be out of step."""

    _last_was_sync = True

    @property
    def is_synced(self) -> bool:
        return self._last_was_sync and not self.result_queue

    def _enqueue_sync(self) -> None:
        super()._enqueue_sync()
        self.result_queue[-1] = _SYNC

    def _process_results(self, queued: Any, results: list[PGresult]) -> None:
        self._last_was_sync = results[0].status == pq.ExecStatus.PIPELINE_SYNC
        failed = results[0].status == pq.ExecStatus.FATAL_ERROR
        if queued is _SYNC and failed and self.pgconn.status == pq.ConnStatus.OK:
            self.result_queue.appendleft(_SYNC)
        super()._process_results(None if queued is _SYNC else queued, results)


@cache
def _pipeline_class(theirs: type) -> type:
    return type(theirs.__name__, (PipelineOverrides, theirs), {})


def pipeline_of(conn: Handle) -> Any:
    """psycopg makes its pipelines itself, so each gets our overrides at its first wait."""
    if (pipeline := conn._pipeline) and not isinstance(pipeline, PipelineOverrides):
        pipeline.__class__ = _pipeline_class(pipeline.__class__)
    return pipeline


def forget_pipeline(conn: Handle) -> None:
    """psycopg keeps a pipeline that lost its connection, but a handle can move to another."""
    conn._pipeline = None


def sync_steps(pipeline: BasePipeline) -> PQGen[None]:
    return pipeline._sync_gen()


_OF_ONE_HANDLE = (
    *("borrow", "first_dialect", "lock", "adapters"),
    *("_prepared", "_notifies_backlog", "_pipeline"),
)
_HANDLERS = ("_notice_handlers", "_notify_handlers")
_OF_PSYCOPG = {*vars(ConnectionOverrides), "cursor_factory", "server_cursor_factory"}


class ClientState(NamedTuple):
    """What each handle of one server connection starts with."""

    connection_class: Any
    is_custom: bool
    """Whether that class comes from the user, and so may have an __init__ and read `pgconn`."""
    adapters: AdaptersMap
    autocommit: bool
    begin: bytes = b"BEGIN"
    attributes: tuple[tuple[str, Any], ...] = ()
    needs_configure: bool = False
    """Whether configure= changes `own_state`, which no two handles may share."""

    def own_state(self, conn: Handle) -> object:
        """A snapshot of a custom class's own attributes. If it cannot be made, it equals none."""
        own = {
            name: value
            for name, value in vars(conn).items()
            if not (name in _OF_ONE_HANDLE or name in _OF_PSYCOPG or isinstance(value, AdaptersMap))
        }
        try:
            return self.is_custom and pickle.dumps(own)
        except Exception:
            return object()

    def initialise(self, conn: Handle) -> None:
        if self.is_custom:
            type(conn).__init__(conn, conn.pgconn)
        for name, value in self.attributes:
            # What psycopg changes in place is copied, so that the change dies with the handle.
            is_mutable = isinstance(value, AdaptersMap) or name in _HANDLERS
            setattr(conn, name, type(value)(value) if is_mutable else value)

    def changed_by(self, conn: Handle, before: dict[str, Any]) -> "ClientState":
        """A copy with what configure= did to a handle whose attributes were `before`."""
        changed = {
            name: value
            for name, value in vars(conn).items()
            if name not in _OF_ONE_HANDLE
            and (isinstance(value, AdaptersMap) or name not in before or value is not before[name])
        }
        return self._replace(
            adapters=vars(conn).get("adapters", self.adapters),
            autocommit=conn.borrow.transaction.autocommit,
            begin=conn.borrow.transaction.begin,
            attributes=tuple((dict(self.attributes) | changed).items()),
        )


class PGconnAtRest:
    """What `info` shows of a libpq connection that another borrower may have by now."""

    status = pq.ConnStatus.OK
    error_message = b""
    _encoding = "utf-8"

    def __init__(self, pgconn: PGconn, reports: dict[bytes, bytes | None]) -> None:
        self._pgconn, self._reports = pgconn, reports

    def parameter_status(self, name: bytes) -> bytes | None:
        return self._reports.get(name.lower())

    def get_error_message(self, encoding: str = "") -> str:
        return ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pgconn, name)


# Cursors.


class CursorOverrides:
    _conn: Handle
    _pgconn: Any = property(attrgetter("_conn.borrow.pgconn"), lambda cursor, pgconn: None)
    """Looked up each time, since a handle can move to another connection."""

    def _check_result_for_fetch(self) -> PGresult:
        self._conn.borrow.check_live()
        return super()._check_result_for_fetch()  # type: ignore[misc,no-any-return]

    def _stream_send_gen(self, *args: Any, **kwargs: Any) -> PQGen[None]:
        self._conn.lock.expect_stream()
        return super()._stream_send_gen(*args, **kwargs)  # type: ignore[misc,no-any-return]

    def _start_copy_gen(self, statement: Any, *args: Any, **kwargs: Any) -> PQGen[None]:
        self._conn.lock.expect_copy(statement)
        return super()._start_copy_gen(statement, *args, **kwargs)  # type: ignore[misc,no-any-return]


class NamedCursorOverrides(CursorOverrides):
    """The server runs a cursor's query as it is read, so each read needs the cursor's tenant."""

    _tenant: Tenant | None = None

    def _declare_gen(self, *args: Any, **kwargs: Any) -> PQGen[None]:
        yield from super()._declare_gen(*args, **kwargs)  # type: ignore[misc]
        self._tenant = self._conn.borrow.tenant_in_force()

    def _fetch_gen(self, num: int | None) -> PQGen[Any]:
        return self._as_its_tenant(super()._fetch_gen(num))  # type: ignore[misc]

    def _scroll_gen(self, value: int, mode: str) -> PQGen[None]:
        return self._as_its_tenant(super()._scroll_gen(value, mode))  # type: ignore[misc]

    def _as_its_tenant(self, steps: PQGen[Any]) -> PQGen[Any]:
        # Outside a transaction, the commit has already stored its rows.
        if self._pgconn.transaction_status == pq.TransactionStatus.INTRANS:
            yield from self._conn._start_query(self._tenant)
        return (yield from steps)


def _values(converted: PostgresQuery) -> Sequence[Buffer | None] | None:
    """The parameters, unless client-side binding has put them in the text."""
    return None if isinstance(converted, PostgresClientQuery) else converted.params


def _stock_str_dumper() -> type:
    adapters = AdaptersMap()
    adapters.register_dumper(str, StrDumperUnknown)  # This takes its twin in C, if there is one.
    return adapters.get_dumper(str, PyFormat.AUTO)


_STOCK_STR_DUMPER = _stock_str_dumper()


def _inspect(cursor: Cursor, query: object, converted: PostgresQuery) -> Statement:
    backend = cursor._conn.borrow.backend
    assert backend
    statement = backend.session.dialect.analyse_sent(converted.query)
    if statement.checks:
        own_strings = cursor.adapters.get_dumper(str, PyFormat.AUTO) is not _STOCK_STR_DUMPER
        check_sent(statement, _values(converted), converted.types, own_strings)
        in_text = converted.params if isinstance(converted, PostgresClientQuery) else None
        check_literals(statement, query, in_text or (), cursor)
    return statement


def convert(cursor: Cursor, query: Any, params: Any) -> tuple[Statement, Any, Any, Any]:
    """Begin a cursor's execute(). Gives the statement, and its values, types and formats."""
    cursor._reset()
    if cursor._last_query is not query or cursor._conn.borrow.is_detached:
        cursor._last_query, cursor._tx = None, Transformer(cursor)
    converted = cursor._query = _stock_convert_query(cursor, query, params)
    statement = _inspect(cursor, query, converted)
    return statement, _values(converted), converted.types, converted.formats


def set_result(cursor: Cursor, query: Any, result: PGresult, moved: bool) -> None:
    backend = cursor._conn.borrow.backend
    dates = backend and backend.session.date_settings
    if moved or dates:
        cursor._tx = Transformer(reading_under(dates, cursor) if dates else cursor)
    cursor._set_results([result])
    cursor._last_query = None if dates else query


def set_status_message(cursor: Cursor, message: bytes) -> None:
    cursor._statusmessage = message


def close_on_client(cursor: BaseCursor[Any, Any]) -> None:
    cursor._close()


class _GuardedQuery:
    """executemany() converts once and then only dumps, so each dump must be looked at."""

    def __init__(self, cursor: Cursor, query: object, converted: PostgresQuery) -> None:
        self._cursor, self._written, self._converted = ref(cursor), query, converted
        self._guard()

    def _guard(self) -> None:
        cursor = self._cursor()  # Weak, since the cursor keeps its query.
        assert cursor is not None
        conn, converted = cursor._conn, self._converted
        self.statement = statement = _inspect(cursor, self._written, converted)
        conn.lock.see(statement, _values(converted), self._written)
        self.query = statement.text
        if statement.refused_read_only and conn._pipeline:
            next(conn._exec_command(WRITABLE_CHECK), None)  # Only queued, so it does not wait.
            conn._prepared.forget()

    def dump(self, params: Any) -> None:
        self._converted.dump(params)
        self._guard()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._converted, name)


def _fetch_for_stream(pgconn: PGconn) -> PQGen[PGresult | None]:
    """cursor.stream() fetches until None, which never comes once a peer has begun a COPY."""
    result: PGresult | None = yield from psycopg.generators.fetch(pgconn)
    if result and result.status in _COPYING:
        raise psycopg.ProgrammingError("COPY cannot be used with this method; use copy() instead")
    return result


_COPYING = (pq.ExecStatus.COPY_IN, pq.ExecStatus.COPY_OUT, pq.ExecStatus.COPY_BOTH)
psycopg._cursor_base.fetch = _fetch_for_stream  # type: ignore[attr-defined]
_stock_convert_query: Callable[..., PostgresQuery] = BaseCursor._convert_query


@wraps(_stock_convert_query)
def _convert_query(cursor: Cursor, query: Any, params: Any = None) -> Any:
    """Our one look at what psycopg sends by itself.

    It is put on psycopg's own class, because a cursor made by calling its class is not one of ours.
    """
    converted, conn = _stock_convert_query(cursor, query, params), cursor._conn
    if not (isinstance(conn, ConnectionOverrides) and conn.lock.is_sending):
        return converted
    guarded = _GuardedQuery(cursor, query, converted)
    statement = guarded.statement
    return guarded if statement.cypher or statement.sets or statement.origin else converted


BaseCursor._convert_query = _convert_query  # type: ignore[method-assign,assignment]
