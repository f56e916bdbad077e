"""Statement text as tokens. SQL and Cypher share the server's one lexer."""

import re
from collections.abc import Iterable, Iterator

STRING = b"'"
OPENERS = frozenset([b"(", b"[", b"{"])
CLOSERS = frozenset([b")", b"]", b"}"])

# The bytes from a start to an end, and what takes their place.
Edit = tuple[int, int, bytes]

_TOKEN = re.compile(
    rb"""
      (?P<line> --[^\n\r]*+ )
    | (?P<block> /\* )
    | (?P<string>
          e' (?: [^'\\]++ | \\. | '' | '[ \t\f]*+[\n\r]\s*+' )*+ '?
        | (?: u& | [bxn] )? ' (?: [^']++ | '' )*+ '?
        | (?P<tag> \$ (?: [a-z_\x80-\xff] [\w\x80-\xff]*+ )? \$ )
      )
    | (?: u& )? " (?: [^"]++ | "" )*+ "?
    | [a-z_\x80-\xff] [\w$\x80-\xff]*+
    | \$ \d++
    | \d++ (?: \.(?!\.) \d*+ )? (?: e[+-]?\d++ )?
    | :: | \.\. | [+<>!]= | <> | =~ | \S
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(rb"/\*|\*/")
_NAME = re.compile(rb'[a-z_"\x80-\xff]')


class Tokens:
    """`words` are in lower case, without comments, and with `STRING` for each string."""

    __slots__ = ("partners", "spans", "text", "words")

    def __init__(self, text: bytes) -> None:
        self.text = text
        self.words: list[bytes] = []
        self.spans: list[tuple[int, int]] = []
        lowered = text.lower()
        end = 0
        while token := _TOKEN.search(lowered, end):
            start, end = token.span()
            if token.lastgroup is None:
                self.words.append(token[0])
                self.spans.append((start, end))
            elif token.lastgroup == "string":
                if token["tag"]:
                    closing = text.find(text[start:end], end)
                    end = len(text) if closing < 0 else closing + end - start
                self.words.append(STRING)
                self.spans.append((start, end))
            elif token.lastgroup == "block":
                end = _comment_end(text, start)
        self.partners = _pair_brackets(self.words)

    def __getitem__(self, index: int) -> bytes:
        """The word at `index`, or nothing when that is outside the text."""
        return self.words[index] if 0 <= index < len(self.words) else b""

    def source(self, index: int) -> bytes:
        return self.text[slice(*self.spans[index])]

    def name(self, index: int) -> bytes:
        """What the server reads: a quoted name as it is, any other in lower case."""
        return self.source(index)[1:-1] if self[index][:1] == b'"' else self[index]

    def is_name(self, index: int) -> bool:
        return _NAME.match(self[index]) is not None

    def parameter(self, index: int) -> int | None:
        """Which parameter this token is, counted from 0, if it is one."""
        word = self[index]
        return int(word[1:]) - 1 if word[:1] == b"$" and 1 < len(word) < 10 else None

    def encloses(self, start: int, stop: int, opener: bytes) -> bool:
        """Whether a range is one pair of such brackets, and what is in them."""
        return self[start] == opener and self.partners[start] == stop - 1

    def level(self, start: int, stop: int) -> Iterator[int]:
        """The indexes of a range, without what is inside its brackets or closes them."""
        while start < stop:
            yield start
            start = (self.partners[start] if self.words[start] in OPENERS else start) + 1

    def split(self, start: int, stop: int, separator: bytes = b",") -> Iterator[tuple[int, int]]:
        for index in self.level(start, stop):
            if self.words[index] == separator:
                yield start, index
                start = index + 1
        yield start, stop

    def edited(self, edits: Iterable[Edit]) -> bytes:
        pieces = []
        position = 0
        for start, end, replacement in sorted(edits):
            pieces += [self.text[position:start], replacement]
            position = end
        return b"".join([*pieces, self.text[position:]])


def _comment_end(text: bytes, start: int) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(text, start):
        depth += 1 if mark[0] == b"/*" else -1
        if depth == 0:
            return mark.end()
    return len(text)


def _pair_brackets(words: list[bytes]) -> dict[int, int]:
    """Map each bracket to its partner. One that is never closed runs to the end."""
    partners = {}
    unclosed = []
    for index, word in enumerate(words):
        if word in OPENERS:
            unclosed.append(index)
            partners[index] = len(words)
        elif word in CLOSERS and unclosed:
            partners[index] = opener = unclosed.pop()
            partners[opener] = index
    return partners


def word_set(words: str) -> frozenset[bytes]:
    return frozenset(words.encode().split())
