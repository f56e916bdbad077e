# Generated from _async/lending/user_hooks.py by `make sync`. Edit that file, not this one.
"""Running `configure=`, `setup=`, `check=` and `reset=`, and keeping what they set."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from typing import Any

import psycopg

from ..._claim import Claim
from ..._policy.options import Options
from ..._query import UNKNOWN_SETTING, Statement
from ..._runtime import Expired
from ..._runtime import threads as runtime
from ..._session.baseline import (
    LEFTOVERS_QUERY,
    SETTINGS_QUERY,
    Baseline,
    custom_setting_names,
    limit_from,
)
from ..._session.carried import Carried
from ..._session.ending import nest, send_reset, unnest
from ..._session.transaction import IDLE
from ...errors import DeadlineExceeded, PoolerLimit
from ...scope import Scope
from ..backend import Backend
from ..borrowing import session_state, statements
from ..borrowing.tenant import SETTINGS_LOST
from ..handle.connection import Connection, new_handle

Hook = Callable[[Connection], runtime.Outcome[Any]]

_VISIBLY_LOCAL = re.compile(
    rb"\bSET\s+(?:LOCAL|TRANSACTION)\b|\bset_config\b[^;]{0,200}?,\s*true\s*\)", re.IGNORECASE
)
_LISTENS = re.compile(rb"(?:^|;)\s*LISTEN\b", re.IGNORECASE)


@contextmanager
def temporary_handle(backend: Backend, options: Options[Any], claim: Claim) -> Iterator[Connection]:
    """A handle for a hook that has no borrower. It stays on this backend, and gives it back."""
    conn = new_handle(None, options, claim, backend)
    try:
        yield conn
    finally:
        conn.borrow.end()


def configure(conn: Connection, backend: Backend, hook: Hook) -> None:
    """Run the hook on a new connection, and make what it set the state that borrows start in."""
    session, before = backend.session, dict(vars(conn))
    own_state = backend.client.own_state(conn)
    baseline, shared = session.state.baseline, session.state.shared
    session.state.leave_limit_alone()  # Or our limit would be taken for the hook's.
    with Scope(inherit=False):
        settings = _record(conn, backend, hook, "configure")
    reconfigures = _finish_recording(conn, backend, shared, "configure")
    graph = settings.pop("graph_path", baseline.graph)
    limit = settings.pop("statement_timeout", None)
    limit_ms = limit_from(limit) if limit else baseline.limit
    session.rebase(Baseline(graph, limit_ms, tuple(settings.items())))
    if backend.client.own_state(conn) == own_state:
        backend.set_client(backend.client.changed_by(conn, before), reconfigures)
    else:
        backend.set_client(backend.client._replace(needs_configure=True), reconfigures)
        send_reset(session, inf)  # The hook is to find nothing of its first run.


def set_up(conn: Connection, options: Options[Hook]) -> None:
    """Run the hooks that begin a borrow."""
    borrow = conn.borrow
    assert borrow.backend
    if borrow.backend.needs_configure and options.configure:
        borrow.backend.note_configured()
        tenant, named = borrow.tenant, set(borrow.tenancy.named)
        borrow.use_graph(None)
        borrow.use_settings(())
        with Scope(inherit=False):
            _set_up(conn, options.configure, "configure")
        (conn if tenant.graph else borrow).use_graph(tenant.graph)
        borrow.use_settings(tenant.settings)
        borrow.tenancy.named = named
    if options.setup:
        _set_up(conn, options.setup, "setup")


def run_and_commit(conn: Connection, hook: Hook, name: str) -> list[bytes]:
    """Gives the texts and the values that the hook sent."""
    with conn.borrow.in_hook() as sent:
        _call(conn, hook, name)
        conn.commit()
    return [bytes(it) for each, values in sent for it in (each.text, *(values or ())) if it]


def _call(conn: Connection, hook: Hook, name: str) -> None:
    try:
        runtime.within(conn.borrow.deadline.expires_at, hook, conn)
    except Expired:
        raise DeadlineExceeded(f"the deadline passed in {name}=") from None


def _set_up(conn: Connection, hook: Hook, name: str) -> None:
    """Run a hook at the start of a borrow, and make what it sets hold for all of that."""
    borrow, backend = conn.borrow, conn.borrow.backend
    assert backend
    if not backend.session.state.shared:
        with borrow.in_hook() as sent:
            _call(conn, hook, name)
            # Commit, so that no rollback undoes the hook, unless that would end a local setting.
            is_local = any(_VISIBLY_LOCAL.search(each.text) for each, _ in sent)
            if borrow.status != IDLE and not is_local:
                _commit_and_keep(conn, backend, [each for each, _ in sent])
        return
    state = backend.session.state
    settings = _record(conn, backend, hook, name)
    limit = settings.pop("statement_timeout", "0")
    ceiling = limit_from(limit) if state.borrower_owns_limit else None
    if graph := settings.pop("graph_path", None):
        borrow.use_graph(graph)
    given = dict(borrow.tenant.settings)
    state.keep_for_borrow(tuple(it for it in settings.items() if it[0] not in given), ceiling)
    _finish_recording(conn, backend, True, name)


def _commit_and_keep(conn: Connection, backend: Backend, sent: list[Statement]) -> None:
    """What a function or a trigger has set for the hook's transaction is set again after it."""
    found, by = Carried(), conn.borrow.deadline.expires_at
    found.functions.update(name for each in sent for name in each.calls if name != "set_config")
    session = backend.session
    is_plain = all(each.sets and each.session_state for each in sent)
    if not (found.functions or (not is_plain and (session.can_ask_more or session.overridden()))):
        return conn.commit()
    before = session_state.read_settings(backend, found, by)
    conn.commit()
    after = session_state.read_settings(backend, found, by) if before else {}
    if before is None or after is None or found.names.get(UNKNOWN_SETTING) is False:
        raise psycopg.ProgrammingError(SETTINGS_LOST)
    if ended := dict(before.items() - after.items()):
        conn.borrow.ensure_carried().keep(ended)
    return None


def _record(conn: Connection, backend: Backend, hook: Hook, name: str) -> dict[str, str]:
    """Run a hook, and give the session's settings after it."""
    session = backend.session
    shared = session.state.shared
    if shared:
        conn.borrow.settled(backend)
        conn.borrow.exchange(backend, nest(session))  # Holds on to one server connection.
    session.mark_used()
    sent = run_and_commit(conn, hook, name)
    if shared and _LISTENS.search(b";".join(sent)):  # The server lists it only after a commit.
        raise _cannot_last(name, "a LISTEN")
    earlier = (key.encode() for key, _ in session.state.local_settings)
    names = ",".join(custom_setting_names([*sent, *earlier]))
    rows = _ask(conn, SETTINGS_QUERY, [names.encode(), session.server.greeting.login.encode()])
    of_pooler = dict(session.server.pooler_settings) if shared else {}
    return {key: value for key, value, _ in rows if of_pooler.get(key) != value}


def _finish_recording(conn: Connection, backend: Backend, shared: bool, name: str) -> bool:
    """End what `_record()` began. Gives whether the hook left anything besides settings."""
    leftovers = _ask(conn, LEFTOVERS_QUERY, None)
    if shared:
        conn.borrow.exchange(backend, unnest(backend.session))
    if shared and leftovers:
        raise _cannot_last(name, leftovers[0][0])
    return bool(leftovers)


def _ask(conn: Connection, query: bytes, values: list[bytes] | None) -> list[Any]:
    with conn.borrow.in_hook():
        rows = statements.ask(conn.borrow, query, values)
        conn.commit()
    return rows


def _cannot_last(hook: str, leftover: str) -> PoolerLimit:
    return PoolerLimit(
        f"{hook}= left {leftover}, which cannot last behind a pooler in transaction mode. Only "
        'settings and the role can. For a pooler in session mode, give the pool pooler="session"'
    )
