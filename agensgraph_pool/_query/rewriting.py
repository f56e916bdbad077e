"""Edits to a statement's text, made on ranges of tokens so that they nest in any order."""

from bisect import bisect_left
from dataclasses import dataclass
from itertools import count

from ..errors import UnsafeStatement
from .tokens import Tokens
from .tree import Span

Part = bytes | Span

# Some edits repeat an operand, so nesting them doubles the text at each level.
_MAX_GROWTH = 8 * 2**20
_MAX_NESTING = 400
_TOO_LONG = (
    "the guards against the server's faults would make this statement too long: compute the "
    "arguments of nested functions in a WITH first"
)


@dataclass(slots=True, eq=False)
class _Version(Span):
    depth: int
    """How many of the range's own edits it has."""


class Edits:
    """A `Span` among an edit's parts stands for that text, with the edits inside it applied."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens = tokens
        self._layers: dict[int, dict[int, list[tuple[Part, ...]]]] = {}
        """By start and stop: the edits of one range, from the innermost on."""
        self._starts: list[int] = []
        self._rendered: dict[tuple[int, int, int], bytes] = {}
        self._taken: set[bytes] | None = None
        self._numbers = count(1)
        self._added = self._nesting = 0

    def replace(self, span: Span, *parts: Part) -> None:
        """Put other text for a range, inside whatever is wrapped around it."""
        self._of(span, parts).insert(0, parts)

    def wrap(self, span: Span, *parts: Part) -> None:
        """The same, but outside the range's other edits."""
        self._of(span, parts).append(parts)

    def so_far(self, span: Span) -> Span:
        """Stands for a range without what is wrapped around it from now on."""
        layers = self._layers.get(span.start, {}).get(span.stop, [])
        return _Version(span.start, span.stop, len(layers))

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
        text, spans = self._tokens.text, self._tokens.spans
        if not self._layers:
            return text
        self._starts = sorted(self._layers)
        return text[: spans[0][0]] + self._render(0, len(spans)) + text[spans[-1][1] :]

    def _of(self, span: Span, parts: tuple[Part, ...]) -> list[tuple[Part, ...]]:
        self._added += sum(len(part) for part in parts if isinstance(part, bytes))
        if self._added > _MAX_GROWTH:
            raise UnsafeStatement(_TOO_LONG)
        return self._layers.setdefault(span.start, {}).setdefault(span.stop, [])

    def _render(self, start: int, stop: int, depth: int | None = None) -> bytes:
        """The text of a range, with the innermost `depth` of its own edits, or with all."""
        layers = self._layers.get(start, {}).get(stop, [])
        depth = len(layers) if depth is None else depth
        if (text := self._rendered.get((start, stop, depth))) is None:
            pieces = bytearray()
            self._nesting += 1
            if self._nesting > _MAX_NESTING:
                raise UnsafeStatement(_TOO_LONG)
            for part in layers[depth - 1] if depth else self._inner_parts(start, stop):
                if isinstance(part, bytes):
                    pieces += part
                elif isinstance(part, _Version):
                    pieces += self._render(part.start, part.stop, part.depth)
                else:
                    is_same = depth and (part.start, part.stop) == (start, stop)
                    pieces += self._render(part.start, part.stop, depth - 1 if is_same else None)
                if len(pieces) > len(self._tokens.text) + _MAX_GROWTH:
                    raise UnsafeStatement(_TOO_LONG)
            self._nesting -= 1
            text = self._rendered[start, stop, depth] = bytes(pieces)
        return text

    def _inner_parts(self, start: int, stop: int) -> list[Part]:
        """The widest edited ranges inside a range, and the text between them."""
        text, spans, starts = self._tokens.text, self._tokens.spans, self._starts
        parts: list[Part] = []
        position, n = spans[start][0], bisect_left(starts, start)
        while n < len(starts) and (first := starts[n]) < stop:
            inside = (end for end in self._layers[first] if end < stop + (first > start))
            if last := max(inside, default=0):
                parts += [text[position : spans[first][0]], *self._spaced(first, last)]
                position = spans[last - 1][1]
            n = bisect_left(starts, max(last, first + 1), n)
        return [*parts, text[position : spans[stop - 1][1]]]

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
