"""Which changes of tenant the database's functions make unsafe for the plans that a session keeps.

A function's own plans are shared by all who use the session, and the value of an IMMUTABLE one
becomes part of its caller's plan. The patterns match too much rather than too little.
"""

# The kinds of change, as bits.
GRAPH, ROLE, SETTING, CUSTOM, PATH = 1, 2, 4, 8, 16
HIDDEN = 32
"""A function was called, and may have changed a custom setting, which the server cannot list."""
VISIBLE = GRAPH | ROLE | SETTING | CUSTOM

NEW_FUNCTION = "agensgraph-pool found a new function, and will discard its plans and try again"

# Gives a checksum of the functions, and the unsafe changes, which are $2 while the checksum is $1.
# SQL has no way to raise, so it fails on a setting that cannot exist if one of those is in $3.
# Languages 12 and 13 are C, and 14 is SQL.
LOOK = rb"""
WITH own AS NOT MATERIALIZED (
    SELECT *, xmin, ctid FROM pg_catalog.pg_proc WHERE oid >= 16384 AND prolang NOT IN (12, 13)
), unsafe AS (
    SELECT checksum, CASE WHEN checksum = $1::int8 THEN $2::int ELSE (
        SELECT coalesce(bit_or(CASE
            WHEN prolang NOT IN (
                14, (SELECT oid FROM pg_catalog.pg_language WHERE lanname = 'plpgsql'))
                OR source ~ $$(?x) \m(graph_path|(all)?shortestpaths?|dijkstra)\M
                | \m(match|merge|create|insert)\s*([("]|[^\s=]*\s*(=|/\*|--))
                | \m(exists|size)\s*(\(\s*)?(\([\s(]*(?![\s(]|select\M)|\{|/\*|--)
                | \m(count|collect|array|value|in)\s*\{ | \mload\s*(from\M|/\*|--)$$ THEN %d
            WHEN prolang = 14 THEN 0
            WHEN source ~ $$\m(?!(new|old|pg_catalog)\.)\D\w*"?\s*\.\s*[^\s.]$$ THEN %d
            ELSE %d END
        | CASE WHEN provolatile <> 'i' THEN 0
            WHEN source ~ 'current_setting' THEN %d
            WHEN oid IN (SELECT objid FROM pg_catalog.pg_depend WHERE deptype = 'e') THEN 0
            WHEN source ~ $$\m(show|from|table|execute|user|(current|session|has|pg_has)_\w+)\M$$
                OR regexp_split_to_array(source, '\W+')
                && ARRAY(SELECT lower(proname) COLLATE "C" FROM own WHERE provolatile <> 'i')
            THEN %d ELSE 0 END
        ) & CASE WHEN bool_or(source ~ $$set_config|set\s+(\w+\s+)?[\w"%%]+[.%%]$$)
            THEN -1 ELSE ~%d END, 0)
        FROM own, lower(coalesce(nullif(prosrc, ''), pg_get_functiondef(oid)) COLLATE "C") AS source
    ) END AS changes FROM (
        SELECT coalesce(hash_array_extended(array_agg(xmin), sum(hashtid(ctid))), 0) FROM own
    ) AS now (checksum) OFFSET 0
)
SELECT checksum, CASE WHEN changes & $3::int = 0 THEN changes ELSE current_setting('%b')::int END,
    current_setting('transaction_isolation') = 'read committed'
FROM unsafe""" % (
    GRAPH | ROLE | SETTING,
    ROLE | SETTING,
    SETTING,
    ROLE | SETTING | CUSTOM | HIDDEN,
    ROLE | SETTING | CUSTOM | HIDDEN,
    HIDDEN,
    NEW_FUNCTION.encode(),
)
