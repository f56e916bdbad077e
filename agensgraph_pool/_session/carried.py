"""The role and settings that a borrower set by hand, kept for when it is on another connection.

Otherwise a streamed response, a background task, or the next transaction behind a pooler would run
without its tenant, and row security would show it everyone's rows.

The role, the graph and the search_path are asked of the server, which cannot list custom settings.
So their names come from the statements' text and from the source of the functions that those call,
and their values from the server.
"""

from collections.abc import Iterable, Mapping, Sequence

from psycopg.pq.abc import PGresult

from .._policy.settings import Tenant, in_order, literal, merged
from .._query import UNKNOWN_SETTING
from .greeting import Greeting
from .wire import first_row

Row = Sequence[str | None]

PARTS = ("graph_path", "session_authorization", "role", "search_path")
"""The parts of a tenant that the server can always show."""
PARTS_QUERY = b"SELECT " + b", ".join(
    b"pg_catalog.current_setting('%b', true)" % name.encode() for name in PARTS
)

# The pool sets the first two itself, and the others belong to one transaction.
_NOT_CARRIED = {
    *("statement_timeout", "client_encoding", "all"),
    *("transaction_isolation", "transaction_read_only", "transaction_deferrable"),
}

# For the functions named in $1 and those that they call: the name of each setting that they may set
# ('' if it is computed), its value now, and whether it may outlast the transaction.
FUNCTIONS_QUERY = rb"""
WITH RECURSIVE own (proname, source) AS NOT MATERIALIZED (
    SELECT proname, coalesce(nullif(prosrc, ''), pg_catalog.pg_get_functiondef(oid)) COLLATE "C"
    FROM pg_catalog.pg_proc WHERE oid >= 16384
), called (source) AS (
    SELECT source FROM own WHERE proname = ANY (pg_catalog.string_to_array($1, E'\1')::name[])
    UNION SELECT own.source FROM called,
        pg_catalog.regexp_matches(source, $$([^]["'\s(),;.:=<>|*/+-]+)"?\s*\($$, 'g') AS word, own
    WHERE proname IN (word[1]::name, lower(word[1])::name)
), named (name, lasts) AS (
    SELECT coalesce(lower(part[1]), ''), part[2] !~* $$,\s*true\s*\)$$
    FROM called, pg_catalog.regexp_matches(source,
        $$set_config"?\s*\(\s*(?:'([^']+)'(?:::text)?\s*(?=,))?((?:[^;s]|s(?!et_config))*)$$, 'gi'
    ) AS part
    UNION ALL SELECT
        CASE WHEN part[1] <> '' AND part[4] <> '' THEN '' WHEN part[3] = 'time' THEN 'timezone'
            ELSE replace(part[3], '"', '') END,
        part[2] IS DISTINCT FROM 'local'
    FROM called, pg_catalog.regexp_matches(lower(source),
        $$(['$]\s*)?\m(?:re)?set\s+(?:(local|session)\s+)?([\w."]*)(%|'\s*\|\|)?$$, 'g') AS part
    WHERE part[3] <> '' OR part[1] <> '' AND part[4] <> ''
)
SELECT name, pg_catalog.current_setting(name, true), lasts FROM named
WHERE CASE WHEN name = '' THEN true
    WHEN strpos(name, '.') > 0 THEN pg_catalog.current_setting(name, true) IS NOT NULL
    ELSE name IN (SELECT lower(name) FROM pg_catalog.pg_settings WHERE source = 'session') END
"""
_UNQUOTED = str.maketrans("", "", '" ')


def name_list(functions: Iterable[str]) -> bytes:
    return "\1".join(functions).encode()


def parts_in(result: PGresult) -> dict[str, str]:
    return dict(zip(PARTS, first_row(result), strict=True))


def differing_parts(
    shown: Mapping[str, str], in_force: Mapping[str, str | None], greeting: Greeting
) -> dict[str, str]:
    """The parts that are neither what the pool has set nor, where it has set none, the default."""
    defaults = (greeting.graph, greeting.login, greeting.role, greeting.search_path)
    expected = dict(zip(PARTS, defaults, strict=True)) | dict(in_force)
    return {
        name: value
        for name, value in shown.items()
        if name in PARTS
        and (usual := expected[name]) is not None
        and value.translate(_UNQUOTED) != usual.translate(_UNQUOTED)
    }


class Carried:
    def __init__(self) -> None:
        self.names: dict[str, bool] = {}
        """The settings whose values are yet to be read, and whether each outlasts a commit."""
        self.functions: set[str] = set()
        """The called functions whose source is yet to be looked at."""
        self.is_lost = False
        """Whether something was set that could not be read."""
        self._values: dict[str, str] = {}
        self.seen_before_commit: dict[str, str] | None = None
        """The values at the last commit, local ones too, until another statement runs."""

    @property
    def has_unread(self) -> bool:
        return bool(self.names or self.functions)

    def note_names(self, names: Iterable[str], lasts: bool) -> None:
        for name in names:
            self.names[name] = lasts or self.names.get(name, False)
        if "all" in self.names:  # RESET ALL
            self.names.update(dict.fromkeys(self._values, True))

    def note_functions(self, rows: Iterable[Row]) -> dict[str, str]:
        """Take the answer to `FUNCTIONS_QUERY`, and give the values in it."""
        self.functions.clear()
        for name, _, lasts in rows:
            self.note_names([name or UNKNOWN_SETTING], lasts == "t")
        return {name: value for name, value, _ in rows if name and value is not None}

    def read_query(self) -> bytes:
        calls = (b"pg_catalog.current_setting(%b, true)" % literal(name) for name in self.names)
        return b"SELECT " + b", ".join(calls)

    def values_in(self, row: Row) -> dict[str, str]:
        return {name: it for name, it in zip(self.names, row, strict=True) if it is not None}

    def committed(self, seen: dict[str, str] | None, leaves_connection: bool) -> None:
        """`seen` is what was in force just before. What outlasts the commit is kept if need be."""
        self.seen_before_commit = seen
        if leaves_connection:
            lasting = {name for name, lasts in self.names.items() if lasts and name not in PARTS}
            self.is_lost |= bool(lasting) if seen is None else UNKNOWN_SETTING in lasting
            self._values.update((name, it) for name, it in (seen or {}).items() if name in lasting)

    def keep(self, values: dict[str, str] | None) -> None:
        """None says that the values could not be read."""
        self.is_lost |= values is None
        self._values.update(values or {})

    def forget_names(self) -> None:
        self.names.clear()
        self.functions.clear()

    def override(self, names: Iterable[str]) -> None:
        """The borrower has chosen these settings anew, by other means."""
        for name in names:
            self._values.pop(name, None)

    def applied_to(self, tenant: Tenant) -> Tenant:
        values = {name: it for name, it in self._values.items() if name not in _NOT_CARRIED}
        graph = values.pop("graph_path", None)
        return Tenant(graph or tenant.graph, merged(tenant.settings, in_order(values)))
