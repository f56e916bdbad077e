"""Arrays of hstore. psycopg reads one as plain text, since the type's id differs by database."""

from typing import Any

from psycopg import postgres
from psycopg.adapt import Transformer
from psycopg.pq import Format
from sqlalchemy import ARRAY, TypeDecorator
from sqlalchemy.dialects.postgresql import HSTORE
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

_StockArray: Any = PGDialect_psycopg.colspecs[ARRAY]
_TEXT_ARRAY = postgres.types["text"].array_oid


class Array(_StockArray):  # type: ignore[misc]
    def result_processor(self, dialect: Any, coltype: object) -> Any:
        process, item = super().result_processor(dialect, coltype), self.item_type
        while isinstance(item := item.dialect_impl(dialect), TypeDecorator):
            item = item.impl_instance
        if not isinstance(item, HSTORE):
            return process
        split = Transformer().get_loader(_TEXT_ARRAY, Format.TEXT).load
        return lambda value: process(split(value.encode()) if isinstance(value, str) else value)
