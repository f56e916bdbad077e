"""A result from libpq, as rows of Python values."""

import gc
from collections.abc import Callable, Iterator, Sequence
from itertools import repeat
from typing import Any

from psycopg.abc import AdaptContext
from psycopg.adapt import AdaptersMap, Transformer
from psycopg.pq import Format
from psycopg.pq.abc import PGresult

from . import adapters, decoding
from .adapters import Parser
from .graph import Result


def _array_parser(oid: int) -> Parser:
    graph_types = AdaptersMap()
    adapters.register_graph_types(graph_types)
    return lambda data: Transformer(graph_types).get_loader(oid, Format.TEXT).load(data)


_PARSERS: dict[int, Parser] = {
    **adapters.PARSERS,
    adapters.JSONB: decoding.parse_json,
    adapters.GRAPHID_ARRAY: _array_parser(adapters.GRAPHID_ARRAY),
    adapters.PATH_ARRAY: _array_parser(adapters.PATH_ARRAY),
}
_COLUMN_PARSERS: dict[int, Callable[[list[bytes]], Sequence[Any]]] = {
    adapters.JSONB: lambda cells: decoding.parse_json(b"[%b]" % b",".join(cells)),
    adapters.VERTEX: decoding.parse_vertices,
    adapters.EDGE: decoding.parse_edges,
}
# Decoding many cells in one call is what makes it fast; this many still fit the processor's cache.
_BATCH = 500
_BATCH_CELLS = 4 * _BATCH
_BATCH_BYTES = 2**18
_MANY_CELLS = 50_000
_NEVER = 2**30


def load(pgresult: PGresult, context: AdaptContext | None) -> Result:
    """Decode a text result. `context` is consulted only for types other than jsonb and graphs."""
    single = pgresult.ntuples == 1
    keys, oids = [], []
    cells: list[Any] = []
    for column in range(pgresult.nfields):
        keys.append(pgresult.fname(column).decode())  # type: ignore[union-attr]
        oids.append(pgresult.ftype(column))
        if single:
            cells.append(pgresult.get_value(0, column))
    if single:
        if oids.count(adapters.JSONB) == len(oids) and None not in cells:
            return Result([tuple(decoding.parse_json(b"[%b]" % b",".join(cells)))], keys)
        pairs = zip(_parsers(oids, context), cells, strict=True)
        return Result(
            [tuple([None if cell is None else parse(cell) for parse, cell in pairs])], keys
        )
    parsers = _parsers(oids, context)
    if not parsers:
        return Result([()] * pgresult.ntuples, keys)
    records: list[tuple[Any, ...]] = []
    for batch in _batches(pgresult, parsers):
        records += batch
    return Result(records, keys)


def load_batches(pgresult: PGresult, context: AdaptContext | None) -> Iterator[Result]:
    """Decode a large result in short steps. Each gives the next rows, and there is at least one."""
    columns = range(pgresult.nfields)
    if not columns or not pgresult.ntuples:
        yield load(pgresult, context)
        return
    keys = [(pgresult.fname(column) or b"").decode() for column in columns]
    parsers = _parsers([*map(pgresult.ftype, columns)], context)
    # A full collection would visit every row made so far, and stop everything for as long. So those
    # are put off until the end. Another result's end may allow them again, hence each time.
    is_large, usual = pgresult.ntuples * len(columns) > _MANY_CELLS, None
    try:
        for batch in _batches(pgresult, parsers):
            if is_large and (thresholds := gc.get_threshold())[2] != _NEVER:
                usual = thresholds
                gc.set_threshold(*usual[:2], _NEVER)
            yield Result(batch, keys)
    finally:
        if usual:
            gc.set_threshold(*usual)


def _parsers(oids: list[int], context: AdaptContext | None) -> list[Parser]:
    parsers: list[Any] = [*map(_PARSERS.get, oids)]
    if None not in parsers:
        return parsers
    loader = Transformer(context).get_loader
    return [_PARSERS.get(oid) or loader(oid, Format.TEXT).load for oid in oids]


def _batches(pgresult: PGresult, parsers: list[Parser]) -> Iterator[list[tuple[Any, ...]]]:
    rows = range(0)
    while rows.stop < pgresult.ntuples:
        rows = range(rows.stop, min(rows.stop + _batch_size(pgresult, rows.stop), pgresult.ntuples))
        columns = [_column(pgresult, rows, n, parse) for n, parse in enumerate(parsers)]
        yield [*zip(*columns, strict=True)]


def _batch_size(pgresult: PGresult, row: int) -> int:
    """Fewer rows where they are wide or large, going by the first of them."""
    if pgresult.ntuples - row < 16:
        return 16
    columns = range(pgresult.nfields)
    size = sum(len(pgresult.get_value(row, column) or b"") for column in columns)
    return min(_BATCH, _BATCH_CELLS // len(columns), _BATCH_BYTES // (size + 1)) or 1


def _column(pgresult: PGresult, rows: range, column: int, parse: Parser) -> Sequence[Any]:
    cells = list(map(pgresult.get_value, rows, repeat(column)))
    parse_all = _COLUMN_PARSERS.get(pgresult.ftype(column))
    if parse_all is None:
        return [None if cell is None else parse(cell) for cell in cells]
    present = list(filter(None, cells))
    if len(present) == len(cells):
        return parse_all(present)
    values = iter(parse_all(present))
    return [None if cell is None else next(values) for cell in cells]
