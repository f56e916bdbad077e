"""The types that a query returns."""

import re
from collections.abc import (
    Callable,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
    ValuesView,
)
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from msgspec import Struct

from ..errors import MultipleResultsFound, NoResultFound
from .names import ID_PATTERN

_ID = re.compile(ID_PATTERN)
_T = TypeVar("_T")


class _PydanticMethods:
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


class GraphId(str, _PydanticMethods):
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


class _Record(Struct, _PydanticMethods, frozen=True):
    pass


class _Element(_Record, frozen=True, eq=False, gc=False):
    """It reads as a mapping of its properties, which is how Pydantic validates it into a model."""

    id: GraphId
    label: str
    if TYPE_CHECKING:

        @property
        def properties(self) -> dict[str, Any]: ...

    def __getitem__(self, key: str) -> Any:
        return self.properties[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.properties)

    def __len__(self) -> int:
        return len(self.properties)

    def __bool__(self) -> bool:
        return True  # Even with no properties, it is not a missing one.

    def get(self, key: str, default: Any = None) -> Any:
        return self.properties.get(key, default)

    def keys(self) -> KeysView[str]:
        return self.properties.keys()

    def values(self) -> ValuesView[Any]:
        return self.properties.values()

    def items(self) -> ItemsView[str, Any]:
        return self.properties.items()

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if type(other) is type(self) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.id)


Mapping.register(_Element)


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


class Rows(list[_T]):
    """A list, with the methods that SQLAlchemy has on `scalars()` and `mappings()`."""

    __slots__ = ()

    def all(self) -> list[_T]:
        return list(self)

    def first(self) -> _T | None:
        return self[0] if self else None

    def one(self) -> _T:
        return _only(self)

    def one_or_none(self) -> _T | None:
        return _only(self) if self else None


def _only(rows: list[_T]) -> _T:
    if not rows:
        raise NoResultFound("one row was required, and the statement gave none")
    if len(rows) > 1:
        raise MultipleResultsFound(f"one row was required, and the statement gave {len(rows)}")
    return rows[0]


class Result(_Record, frozen=True):
    """The rows of a statement, and the names of its columns. It is a sequence of the rows."""

    records: list[tuple[Any, ...]]
    keys: list[str]

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> tuple[Any, ...]: ...
    @overload
    def __getitem__(self, index: slice) -> list[tuple[Any, ...]]: ...
    def __getitem__(self, index: int | slice) -> object:
        return self.records[index]

    index, count = Sequence.index, Sequence.count

    def scalar(self) -> Any:
        """The first column of the first row, or None if there are no rows."""
        return self.records[0][0] if self.records else None

    def scalars(self, index: int = 0) -> Rows[Any]:
        """One column of every row."""
        return Rows([record[index] for record in self.records])

    def one(self) -> tuple[Any, ...]:
        """The only row. Raises `NoResultFound` or `MultipleResultsFound`."""
        return _only(self.records)

    def mappings(self) -> Rows[dict[str, Any]]:
        """Each row as a dict, by the columns' names."""
        if len(set(self.keys)) < len(self.keys):
            raise ValueError(f"two of the columns {self.keys} share a name: rename one with AS")
        return Rows([dict(zip(self.keys, record, strict=True)) for record in self.records])


Sequence.register(Result)
