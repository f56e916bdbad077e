"""The types that a query returns."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import repeat
from typing import Any, Self, overload

from msgspec import Struct

ID_PATTERN = r"^[0-9]{1,5}\.[0-9]{1,15}$"
_ID = re.compile(ID_PATTERN)


class _PydanticHooks:
    """Pydantic is optional, so it is imported only once it calls one of these."""

    __slots__ = ()

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from .schemas import schema_of

        return schema_of(cls)

    @property
    def __pydantic_serializer__(self) -> Any:
        # Pydantic looks for this on a value that is annotated only as Any.
        from .schemas import serializer_of

        cls: type = type(self)
        return serializer_of(cls)


class GraphId(str, _PydanticHooks):
    """The id of a vertex or an edge: `GraphId("3.1")` or `GraphId(3, 1)`.

    It is a string, because as numbers 3.1 and 3.10 would be one id. It sorts as the server's does.
    """

    __slots__ = ()

    @overload
    def __new__(cls, text: str, /) -> Self: ...
    @overload
    def __new__(cls, label_id: int, local_id: int, /) -> Self: ...
    def __new__(cls, first: str | int, second: int | None = None, /) -> Self:
        if isinstance(first, str) and second is None:
            if not _ID.fullmatch(first):
                raise ValueError('a graph id is two whole numbers joined by a dot, such as "3.1"')
            first, second = map(int, first.split("."))
        if type(first) is not int or type(second) is not int:
            raise TypeError('write GraphId("3.1") or GraphId(3, 1)')
        if not (0 <= first < 2**16 and 0 <= second < 2**48):
            raise ValueError("a graph id has a label id below 2**16 and a local id below 2**48")
        return super().__new__(cls, f"{first}.{second}")

    @property
    def label_id(self) -> int:
        return int(self.partition(".")[0])

    @property
    def local_id(self) -> int:
        return int(self.partition(".")[2])

    def __repr__(self) -> str:
        return f"GraphId('{self}')"

    def __lt__(self, other: str) -> bool:
        return _rank(self) < _rank(other)

    def __le__(self, other: str) -> bool:
        return _rank(self) <= _rank(other)

    def __gt__(self, other: str) -> bool:
        return _rank(self) > _rank(other)

    def __ge__(self, other: str) -> bool:
        return _rank(self) >= _rank(other)


def _rank(graph_id: str) -> tuple[int, int]:
    if not isinstance(graph_id, GraphId):
        raise TypeError(f"a GraphId cannot be ordered against {type(graph_id).__name__}")
    return graph_id.label_id, graph_id.local_id


# What the server printed needs no validation.
printed_id: Callable[[str], GraphId] = partial(str.__new__, GraphId)


def printed_ids(texts: Iterable[str]) -> Iterator[GraphId]:
    return map(str.__new__, repeat(GraphId), texts)


class _Record(Struct, _PydanticHooks, frozen=True):
    pass


class _Element(_Record, frozen=True, eq=False, gc=False):
    id: GraphId
    label: str

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if type(other) is type(self) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.id)


class Vertex(_Element, frozen=True):
    """A vertex as it was read. Two are equal when their ids are."""

    properties: dict[str, Any]


class Edge(_Element, frozen=True):
    """An edge from the vertex `start` to the vertex `end`. Two are equal when their ids are."""

    start: GraphId
    end: GraphId
    properties: dict[str, Any]


class Path(_Record, frozen=True):
    """A walk through the graph: `edges[i]` joins `vertices[i]` and `vertices[i + 1]`."""

    vertices: tuple[Vertex, ...]
    edges: tuple[Edge, ...]


class Result(_Record, frozen=True):
    """The rows of a statement, and the names of its columns."""

    records: list[tuple[Any, ...]]
    keys: list[str]
