"""The known state that every borrow starts in, and the commands that restore it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from psycopg.pq.abc import PGconn

from .._policy.settings import Settings, literal

# One more than the longest statement_timeout, so that "none" compares as the longest.
NO_LIMIT = 2**31
_MILLISECONDS = {"": 1, "ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000, "d": 86_400_000}

# PgBouncer tracks these for each client, and would take RESET ALL for the client's own wish.
_ALWAYS_TRACKED = (
    "client_encoding",
    "application_name",
    "DateStyle",
    "TimeZone",
    "standard_conforming_strings",
)
# It applies any others that it tracks with SET, and reports them to the client.
SET_BY_POOLER_QUERY = b"""SELECT pg_catalog.string_agg(name, ',') FROM pg_catalog.pg_settings
WHERE source = 'session' AND context = 'user' AND name NOT IN ('graph_path', 'statement_timeout')"""

# pg_settings lists neither the role nor custom settings, so those are asked for by name: the
# names that the hook sent ($1), and those that the database's functions set.
SETTINGS_QUERY = rb"""
SELECT pg_catalog.lower(name), pg_catalog.current_setting(name), 0 FROM pg_catalog.pg_settings
WHERE source = 'session' AND name NOT IN ('transaction_isolation', 'transaction_read_only',
    'transaction_deferrable')
UNION SELECT name, pg_catalog.current_setting(name, true), 1 FROM (
    SELECT pg_catalog.unnest(pg_catalog.string_to_array($1, ','))
    UNION SELECT (pg_catalog.regexp_matches(
        prosrc, $$(?:set_config\s*\(\s*|set\s+(?:session\s+)?)['"]*(\w+(?:\.\w+)+)$$, 'gi'))[1]
    FROM pg_catalog.pg_proc WHERE oid >= 16384
) AS custom (name)
WHERE pg_catalog.current_setting(name, true) <> ''
    AND name NOT IN (SELECT name FROM pg_catalog.pg_settings)
UNION SELECT 'session_authorization', session_user, 2 WHERE session_user <> $2
UNION SELECT 'role', current_user, 3 WHERE pg_catalog.current_setting('role') <> 'none'
ORDER BY 3, 1
"""

LEFTOVERS_QUERY = b"""
SELECT 'a temporary table' FROM pg_catalog.pg_class
    WHERE relnamespace = pg_catalog.pg_my_temp_schema()
UNION SELECT 'a temporary function' FROM pg_catalog.pg_proc
    WHERE pronamespace = pg_catalog.pg_my_temp_schema()
UNION SELECT 'a LISTEN' FROM pg_catalog.pg_listening_channels()
UNION SELECT 'a prepared statement' FROM pg_catalog.pg_prepared_statements WHERE from_sql
UNION SELECT 'a held cursor' FROM pg_catalog.pg_cursors WHERE is_holdable
UNION SELECT 'an advisory lock' FROM pg_catalog.pg_locks
    WHERE locktype = 'advisory' AND pid = pg_catalog.pg_backend_pid()
"""


class Baseline(NamedTuple):
    graph: str
    """Empty when there is none."""
    limit: int
    """The statement_timeout of the database's owner or of `configure=`, in milliseconds."""
    settings: Settings = ()
    """In an order that can be replayed: the role, which may lack the right to set, is last."""

    def restore(self) -> bytes:
        """The last step of a reset. Its parameter is the next borrower's limit."""
        graph = (("graph_path", self.graph),) if self.graph else ()
        limit = b", pg_catalog.set_config('statement_timeout', $1, false)"
        return restore_command(graph + self.settings) + limit


def pooler_settings(pgconn: PGconn, set_by_pooler: str) -> Settings:
    """What a reset has to restore for the pooler's sake, from the answer to the query above."""
    names = dict.fromkeys([*_ALWAYS_TRACKED, *set_by_pooler.split(",")])
    reports = ((name, pgconn.parameter_status(name.encode())) for name in names)
    return tuple((name.lower(), value.decode()) for name, value in reports if value is not None)


def restore_command(settings: Settings) -> bytes:
    """Give up the role and the advisory locks, and apply `settings`."""
    calls = [
        b"pg_catalog.set_config('session_authorization', NULL, false)",
        # Without the fix of CVE-2024-10978, that leaves the role to come back after a SET LOCAL.
        b"pg_catalog.set_config('role', NULL, false)",
        b"pg_catalog.pg_advisory_unlock_all()",
        *(b"pg_catalog.set_config(%b, %b, false)" % tuple(map(literal, each)) for each in settings),
    ]
    return b"SELECT " + b", ".join(calls)


def limit_from(shown: str) -> int:
    """Milliseconds from what SHOW statement_timeout gives."""
    unit = shown.lstrip("0123456789")
    return int(shown.removesuffix(unit)) * _MILLISECONDS[unit] or NO_LIMIT


def custom_setting_names(sent: Iterable[bytes]) -> list[str]:
    """Every dotted name in `sent`, of which the server will tell the settings apart."""
    text = b" ".join(sent).lower().decode(errors="ignore")  # ASCII alone, as the server does.
    return sorted(set(re.findall(r"\b[^\W\d]\w*+(?:\.\w++)+", text.replace('"', ""))))
