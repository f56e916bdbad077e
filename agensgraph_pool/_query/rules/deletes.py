"""Rules for the rows that a DELETE passes on."""

from ..draft import Draft
from ..functions import Type
from ..rewriting import Part
from ..tokens import quoted_name
from ..tree import PROJECTIONS, Clause, Form
from .common import fresh_rows


def keep_rows_through_deletes(draft: Draft) -> None:
    """DETACH DELETE repeats a row for each edge that it removes, and count() finds only NULL."""
    for query in draft.queries():
        deletes: list[Clause] = []
        for clause in query.clauses:
            if clause.keyword == b"delete":
                deletes.append(clause)
            elif deletes and clause.keyword != b"finish":
                for each in (each for each in deletes if each.modifier):
                    _number_rows(draft, each)
                _count_by_id(draft, deletes[0], clause)
                deletes = []


def _number_rows(draft: Draft, delete: Clause) -> None:
    """The time keeps the rows in their order, and the UUID keeps equal ones apart."""
    time, row = (draft.new_variable(stem, delete) for stem in (b"_time", b"_row"))
    opening = b"WITH *, clock_timestamp() AS %b, gen_random_uuid() AS %b " % (time, row)
    closing = b" WITH DISTINCT *, %b ORDER BY %b" % (fresh_rows(draft, delete), time)
    draft.edits.wrap(delete, opening, delete, closing)


def _count_by_id(draft: Draft, delete: Clause, projection: Clause) -> None:
    columns: list[Part] = []
    for call in projection.expressions if projection.keyword in PROJECTIONS else ():
        if call.form is Form.CALL and call.word == b"count" and len(call.parts) == 1:
            counted = call.parts[0]
            if counted.form is Form.VARIABLE and draft.facts.types[counted] is Type.ELEMENT:
                column = draft.new_variable(b"_id", delete)
                columns += [b", id(%b) AS " % quoted_name(counted.word), column]
                draft.edits.replace(counted, column)
    if columns:
        draft.edits.wrap(delete, b"WITH *", *columns, b" ", delete)
