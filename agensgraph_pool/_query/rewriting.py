"""Edits to a statement's text, made on ranges of tokens so that they nest in any order."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import count

from ..errors import UnsafeStatement
from .tokens import Tokens
from .tree import Span

_Range = tuple[int, int, int]
"""A start and a stop, and how many of the range's own edits count, from the innermost on."""
_Piece = bytes | slice | _Range
"""New text, a stretch of the old, or a range with its edits."""
Part = _Piece | Span

# Some edits repeat an operand, so nesting them doubles the text at each level.
_MAX_GROWTH = 8 * 2**20
_MAX_NESTING = 400
_TOO_LONG = (
    "the guards against the server's faults would make this statement too long: compute the "
    "arguments of nested functions in a WITH first"
)


class Edits:
    """A `Span` among an edit's parts stands for that text, with the edits inside it applied."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._layers: dict[int, dict[int, list[tuple[Part, ...]]]] = {}
        """By start and stop: the edits of one range, from the innermost on."""
        self._starts: list[int] = []
        self._rendered: dict[_Range, bytes] = {}
        self._taken: set[bytes] | None = None
        self._numbers = count(1)
        self.count = self._added = self._nesting = 0

    def replace(self, span: Span, *parts: Part) -> None:
        """Put other text for a range, inside whatever is wrapped around it."""
        self._of(span, parts).insert(0, parts)

    def wrap(self, span: Span, *parts: Part) -> None:
        """Put other text for a range, outside its other edits."""
        self._of(span, parts).append(parts)

    def so_far(self, span: Span) -> _Range:
        """Stands for a range without what is wrapped around it from now on."""
        return span.start, span.stop, len(self._layers.get(span.start, {}).get(span.stop, []))

    def new_name(self, stem: bytes) -> bytes:
        """A name for a variable of ours."""
        if self._taken is None:
            self._taken = {word.strip(b'"') for word in self._tokens.words}
        name = stem
        while name in self._taken:
            name = b"%b%d" % (stem, next(self._numbers))
        self._taken.add(name)
        return name

    def apply(self) -> bytes:
        self._starts = sorted(self._layers)
        return b"".join(map(self._render, self._outermost())) if self._layers else self._tokens.text

    def origin(self, offset: int) -> int:
        """Where a byte of what `apply` gave came from. For new text, where its range starts."""
        pieces, start = self._outermost(), 0
        while True:
            for piece in pieces:
                if offset < (size := len(self._render(piece))):
                    break
                offset -= size
            if not isinstance(piece, tuple):
                return piece.start + offset if isinstance(piece, slice) else start
            pieces, start = list(self._pieces(*piece)), self._tokens.spans[piece[0]][0]

    def _outermost(self) -> list[_Piece]:
        spans = self._tokens.spans
        return [slice(0, spans[0][0]), self.so_far(Span(0, len(spans))), slice(spans[-1][1], None)]

    def _of(self, span: Span, parts: tuple[Part, ...]) -> list[tuple[Part, ...]]:
        self.count += 1
        self._added += sum(len(part) for part in parts if isinstance(part, bytes))
        if self._added > _MAX_GROWTH:
            raise UnsafeStatement(_TOO_LONG)
        return self._layers.setdefault(span.start, {}).setdefault(span.stop, [])

    def _render(self, piece: _Piece) -> bytes:
        if not isinstance(piece, tuple):
            return piece if isinstance(piece, bytes) else self._tokens.text[piece]
        if (text := self._rendered.get(piece)) is None:
            joined = bytearray()
            self._nesting += 1
            if self._nesting > _MAX_NESTING:
                raise UnsafeStatement(_TOO_LONG)
            for inner in self._pieces(*piece):
                joined += self._render(inner)
                if len(joined) > len(self._tokens.text) + _MAX_GROWTH:
                    raise UnsafeStatement(_TOO_LONG)
            self._nesting -= 1
            text = self._rendered[piece] = bytes(joined)
        return text

    def _pieces(self, start: int, stop: int, depth: int) -> Iterator[_Piece]:
        parts = self._layers[start][stop][depth - 1] if depth else self._inner_parts(start, stop)
        for part in parts:
            if not isinstance(part, Span):
                yield part
            elif depth and (part.start, part.stop) == (start, stop):
                yield start, stop, depth - 1
            else:
                yield self.so_far(part)

    def _inner_parts(self, start: int, stop: int) -> list[Part]:
        """The widest edited ranges inside a range, and the text between them."""
        spans, starts = self._tokens.spans, self._starts
        parts: list[Part] = []
        position, n = spans[start][0], bisect_left(starts, start)
        while n < len(starts) and (first := starts[n]) < stop:
            inside = (end for end in self._layers[first] if end < stop + (first > start))
            if last := max(inside, default=0):
                parts += [slice(position, spans[first][0]), *self._spaced(first, last)]
                position = spans[last - 1][1]
            n = bisect_left(starts, max(last, first + 1), n)
        return [*parts, slice(position, spans[stop - 1][1])]

    def _spaced(self, start: int, stop: int) -> list[Part]:
        """An edit may begin or end with a word, which must not run into its neighbour."""
        tokens = self._tokens
        before = start and tokens.spans[start - 1][1] == tokens.spans[start][0]
        after = stop < len(tokens.spans) and tokens.spans[stop - 1][1] == tokens.spans[stop][0]
        return [
            b" " if before and tokens.is_name(start - 1) else b"",
            Span(start, stop),
            b" " if after and tokens.is_name(stop) else b"",
        ]
