"""Which changes of tenant the database's functions make unsafe for the plans that a session keeps.

A function's own plans are shared by all who use the session, and the value of an IMMUTABLE one
becomes part of its caller's plan. The patterns match too much rather than too little.
"""

from time import monotonic

from psycopg.pq.abc import PGresult

from .failures import failing_if
from .wire import Wire

# The kinds of change, as bits.
GRAPH, ROLE, SETTING, CUSTOM = 1, 2, 4, 8
HIDDEN = 16
"""A function was called, and may have changed a custom setting, which the server cannot list."""
VISIBLE = GRAPH | ROLE | SETTING | CUSTOM

DISCARD = b"DISCARD PLANS"
NEW_FUNCTION = "agensgraph-pool found a new function or schema, and will try again"
_SURVEY_LASTS = 1.0
_NO_CHECKSUMS = [b"0", b"0"]

# A Cypher pattern follows one of these words, or stands in exists(), size() or a subquery's braces.
_CYPHER = r"""\m(graph_path|(all)?shortestpaths?|dijkstra)\M
    | \m(match|merge|create|insert)\s*([("]|[^\s=]*\s*(=|/\*|--)) | \mload\s*(from\M|/\*|--)
    | \m(exists|size)\s*(\(\s*)?(\([\s(]*(?![\s(]|select\M)|\{|/\*|--)
    | \m(count|collect|array|value|in)\s*\{"""
# The right to use a schema is checked only when a name in it is looked up.
_QUALIFIER = r"""(?:"([^"]+)"|([\w$]+))\s*\."""
# A literal that may be a date, an amount or an array, and types whose text depends on a setting.
_READ_UNDER_SETTINGS = r"""'[\w\s:/+.,@$(){}"[\]-]*\d[^']*' | '\s*(now\M|\{[^']*null) | \\
    | \$\w*[$] | \m(today|tomorrow|yesterday|float\d?|double|real|bytea|money|xml)\M
    | [^:]=\s*null\M"""
_READS_OUTSIDE = r"\m(show|from|table|execute|user|(current|session|has|pg_has|show)_\w+)\M"
_SETS_CUSTOM = r"""set_config|set\s+(\w+\s+)?[\w"%]+[.%]"""

# A row that is added or changed has a new xmin. Users' oids begin at 16384, and 2200 is `public`.
_CHECKSUM = """pg_catalog.hash_array_extended(
    ARRAY(SELECT xmin FROM pg_catalog.{} WHERE oid >= {}::oid ORDER BY oid), 0)"""
_OF_FUNCTIONS = _CHECKSUM.format("pg_proc", 16384)
_OF_SCHEMAS = _CHECKSUM.format("pg_namespace", 2200)

# Gives the two checksums, and the unsafe changes unless the checksums are $1 and $2.
# Languages 12 and 13 are C. 14 is SQL, which can be inlined into another function's plan.
_SURVEY = rf"""
WITH own AS NOT MATERIALIZED (
    SELECT * FROM pg_catalog.pg_proc
    WHERE oid >= 16384 AND (prolang NOT IN (12, 13) OR prosrc ^@ 'show_config_by_name')
), unstable (name) AS (
    SELECT lower(proname) COLLATE "C" FROM own WHERE provolatile <> 'i'
    UNION SELECT oprname FROM pg_catalog.pg_operator JOIN own ON own.oid = oprcode
    WHERE provolatile <> 'i'
), guarded (name) AS (
    SELECT lower(nspname COLLATE "C") FROM pg_catalog.pg_namespace WHERE nspname <> 'pg_catalog'
        AND NOT has_schema_privilege('public', oid, 'USAGE')
)
SELECT functions, schemas, CASE WHEN (functions, schemas) <> ($1::int8, $2::int8) THEN (
    SELECT coalesce(bit_or(CASE
        WHEN source ~ $p$(?x){_CYPHER}$p$ OR prolang NOT IN (
            14, (SELECT oid FROM pg_catalog.pg_language WHERE lanname = 'plpgsql')
        ) THEN {GRAPH | ROLE | SETTING}
        ELSE {ROLE} * EXISTS (
                SELECT FROM regexp_matches(source, $p${_QUALIFIER}$p$, 'g') AS part
                WHERE coalesce(part[1], part[2]) IN (SELECT name FROM guarded))::int
            | (source ~ $p$(?x){_READ_UNDER_SETTINGS}$p$)::int * {SETTING} END
    | CASE WHEN provolatile <> 'i' THEN 0
        WHEN source !~ 'current_setting'
            AND oid IN (SELECT objid FROM pg_catalog.pg_depend WHERE deptype = 'e') THEN 0
        WHEN source ~ $p${_READS_OUTSIDE}$p$ OR regexp_split_to_array(source, $p$\W+$p$)
            && ARRAY(SELECT name FROM unstable)
            OR source LIKE ANY (ARRAY(
                SELECT '%' || translate(name, $p$\"$p$, '%%') || '%'
                FROM unstable WHERE name ~ $p$\W$p$))
        THEN {ROLE | SETTING | CUSTOM | HIDDEN} ELSE 0 END
    ) & CASE WHEN bool_or(source ~ $p${_SETS_CUSTOM}$p$) THEN -1 ELSE {~HIDDEN} END, 0)
    FROM own, lower(coalesce(nullif(prosrc, ''), pg_get_functiondef(oid)) COLLATE "C") AS source
) END FROM (SELECT {_OF_FUNCTIONS}, {_OF_SCHEMAS} OFFSET 0) AS now (functions, schemas)""".encode()

_FUNCTIONS_DIFFER = f"{_OF_FUNCTIONS} <> $1".encode()
_EITHER_DIFFERS = f"{_OF_FUNCTIONS} <> $1 OR {_OF_SCHEMAS} <> $2".encode()
_ONE_SNAPSHOT = b" OR pg_catalog.current_setting('transaction_isolation') <> 'read committed'"
_CHECK_FUNCTIONS = failing_if(_FUNCTIONS_DIFFER, NEW_FUNCTION)
_CHECK_BOTH = failing_if(_EITHER_DIFFERS, NEW_FUNCTION)


class Functions:
    """What the last survey of the functions found.

    Any client can create one at any moment, so the server compares the checksums at each change.
    """

    def __init__(self, wire: Wire) -> None:
        self.unsafe = VISIBLE
        self._wire, self._surveyed_at = wire, 0.0
        self._checksums: list[bytes] = []

    def send_survey(self) -> None:
        self._wire.send_own(_SURVEY, self._checksums or _NO_CHECKSUMS)
        self._wire.expect(self._take_survey)

    def renew_survey(self) -> None:
        if self._checksums and monotonic() - self._surveyed_at > _SURVEY_LASTS:
            self.send_survey()

    def _take_survey(self, result: PGresult) -> None:
        self._checksums = [result.get_value(0, column) or b"" for column in (0, 1)]
        self.unsafe, self._surveyed_at = int(result.get_value(0, 2) or self.unsafe), monotonic()

    def forget_survey(self) -> None:
        self.unsafe, self._checksums, self._surveyed_at = VISIBLE | HIDDEN, _NO_CHECKSUMS, 0.0

    def seem_safe(self, changes: int) -> bool:
        return bool(self._checksums) and not changes & self.unsafe

    def discard_for(self, changes: int, has_snapshot: bool) -> bytes:
        """The command that makes the plans safe after `changes`."""
        if not self.seem_safe(changes):
            return DISCARD
        doubt = _EITHER_DIFFERS if changes & ROLE else _FUNCTIONS_DIFFER
        doubt = doubt.replace(b"$1", self._checksums[0]).replace(b"$2", self._checksums[1])
        if changes & GRAPH and has_snapshot:  # A statement can call a function that it cannot see.
            doubt += _ONE_SNAPSHOT
        return b"DO $$ BEGIN IF %b THEN DISCARD PLANS; END IF; END $$" % doubt

    def send_check(self, changes: int) -> None:
        """Prepared, and so far cheaper than a DO block. In place of discarding, it fails."""
        if changes & ROLE:
            self._wire.send_own(_CHECK_BOTH, self._checksums)
        else:
            self._wire.send_own(_CHECK_FUNCTIONS, self._checksums[:1])
