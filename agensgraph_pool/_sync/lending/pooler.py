# Generated from _async/lending/pooler.py by `make sync`. Edit that file, not this one.
"""A pooler's mode, which it does not announce.

Session mode cannot be proved from outside: two poolers in transaction mode behind one address look
the same. So only the user can declare it, and all that we can do is prove that wrong.
"""

from time import monotonic

import psycopg
from psycopg import generators
from psycopg.conninfo import make_conninfo
from psycopg.pq.abc import PGresult

from ..._deadline import Deadline
from ..._session.framing import PoolMode
from ..._session.greeting import Greeting
from ...errors import ConfigurationError
from ..backend import Backend

_PID = b"SELECT pg_catalog.pg_backend_pid()"
_PGPOOL = b"SHOW pool_version /* agensgraph-pool looks for Pgpool-II: an error is harmless */"
_ROUNDS = 4
_TIMEOUT = 0.5
_NOT_SESSION = (
    'the pool has pooler="session", but the pooler in front of the server moves clients between '
    "server connections, so one borrower's graph and role would reach another: remove the option"
)
_STAYS_ON_PRIMARY = (b"transaction", b"trans_transaction", b"always")
_SPLITS_TRANSACTIONS = (
    "Pgpool-II would send part of a transaction to a standby, which lacks its writes and its "
    "tenant: set disable_load_balance_on_write = transaction in pgpool.conf"
)


def is_pgpool(backend: Backend, greeting: Greeting, deadline: Deadline) -> bool:
    """Pgpool-II passes on a real process id, and spreads one session over several servers."""
    if backend.watcher.socket.getsockname()[1:2] == (greeting.client_port,):
        return False  # Nothing is in between, so the server's log is spared the error.
    if _ask_pgpool(backend, _PGPOOL, deadline) is None:
        return False
    balances = _ask_pgpool(backend, b"PGPOOL SHOW load_balance_mode", deadline)
    on_write = _ask_pgpool(backend, b"PGPOOL SHOW disable_load_balance_on_write", deadline)
    if balances != b"off" and on_write not in _STAYS_ON_PRIMARY:
        raise ConfigurationError(_SPLITS_TRANSACTIONS)
    return True


def _ask_pgpool(backend: Backend, query: bytes, deadline: Deadline) -> bytes | None:
    backend.pgconn.send_query(query)  # Pgpool-II answers only a simple query.
    asking = generators.execute(backend.pgconn)
    results: list[PGresult] = backend.drive_own(asking, deadline.expires_at)
    return results[-1].get_value(0, 0) if results[-1].ntuples else None


def find_mode(backend: Backend, declared: str | None, deadline: Deadline) -> PoolMode:
    assumed = PoolMode(declared or "transaction")
    info = backend.pgconn.info
    options = {it.keyword.decode(): it.val.decode() for it in info if it.val is not None}
    try:
        other = Backend.open(make_conninfo(**options), deadline.remaining())
    except psycopg.OperationalError:
        return assumed
    try:
        if assumed is not PoolMode.SESSION:
            return PoolMode.STATEMENT if _refuses_begin(other, deadline) else assumed
        if _share_processes(backend, other, deadline):
            raise ConfigurationError(_NOT_SESSION)
        return assumed
    finally:
        other.slot.shut()


def _share_processes(backend: Backend, other: Backend, deadline: Deadline) -> bool:
    ours: set[str] = set()
    theirs: set[str] = set()
    for _ in range(_ROUNDS):
        ours.update(backend.drive_own(backend.session.ask(_PID), deadline.expires_at))
        try:
            theirs.update(other.drive_own(other.session.ask(_PID), monotonic() + _TIMEOUT))
        except psycopg.OperationalError:
            break  # In session mode it may wait for the process that we hold.
    return len(ours) > 1 or len(theirs) > 1 or ours == theirs


def _refuses_begin(other: Backend, deadline: Deadline) -> bool:
    """Statement mode disconnects a client for a BEGIN, so a spare connection tries it."""
    expires_at = min(deadline.expires_at, monotonic() + _TIMEOUT)
    try:
        other.drive_own(other.session.ask(b"BEGIN"), expires_at)
        other.drive_own(other.session.ask(b"ROLLBACK"), expires_at)
    except psycopg.OperationalError as error:
        return "statement pooling" in str(error)
    return False
