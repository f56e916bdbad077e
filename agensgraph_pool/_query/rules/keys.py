"""Rules for keys and labels that the server would not read as they were written."""

from psycopg.abc import Buffer

from ...errors import UnsafeStatement
from ..draft import Draft
from ..statement import Demand
from ..tokens import MAX_NAME, word_set
from ..tree import Form

_BEFORE_KEY_OR_LABEL = word_set(". : vlabel elabel")


def refuse_long_names(draft: Draft) -> None:
    tokens = draft.tokens
    for index, word in enumerate(tokens.words):
        is_long = len(word.strip(b'"').replace(b'""', b'"')) > MAX_NAME and tokens.is_name(index)
        if is_long and (tokens[index - 1] in _BEFORE_KEY_OR_LABEL or tokens[index + 1] == b":"):
            raise UnsafeStatement(
                f"the server cuts a label or a key short at {MAX_NAME} bytes. Shorten it, or write "
                "a key as a string: `n.'key'`, `{'key': 1}`"
            )


def check_folded_keys(draft: Draft) -> None:
    """An unquoted key is read in lower case, while those of a parameter stay as they are."""
    for each in draft.expressions:
        parameter = each.form is Form.PROPERTY and draft.facts.taken_from.get(each.parts[0])
        key = draft.tokens.source(each.stop - 1)
        if parameter and parameter.form is Form.PARAMETER and key != each.word == key.lower():
            draft.demand(parameter, _must_lack(key))


def _must_lack(key: bytes) -> Demand:
    def is_met(value: Buffer | None) -> bool:
        text = bytes(value or b"")
        return b'"%b":' % key not in text or b'"%b":' % key.lower() in text

    name = key.decode(errors="replace")
    return Demand(
        is_met,
        f"has the key {name}, but the server reads `.{name}` in lower case and would find NULL. "
        f'Write `."{name}"`',
    )


def refuse_collected_properties(draft: Draft) -> None:
    """collect() turns a vertex or an edge into a map of its id and its `properties`."""
    keys = (each for each in draft.expressions if each.form is Form.PROPERTY)
    owners = [each.parts[0] for each in keys if each.word != b"properties"]
    wholes = map(draft.facts.taken_from.get, [*owners, *draft.elements])
    if any(whole and whole.form is Form.CALL for whole in wholes):
        raise UnsafeStatement(
            "collect() makes maps of vertices and edges, whose properties read as NULL and which "
            "fit no pattern. Gather them with array_agg(), or collect the property itself"
        )
