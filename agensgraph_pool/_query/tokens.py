"""Statement text as tokens. SQL and Cypher share the server's one lexer."""

import re
from collections.abc import Iterator

STRING = b"'"
OPENERS = frozenset([b"(", b"[", b"{"])
CLOSERS = frozenset([b")", b"]", b"}"])

MAX_NAME = 63
_PARTS = {
    # A string goes on in the next one if a line ends between them.
    b"gap": rb"' (?: [ \t\f] | --[^\n\r]*+ )*+ [\n\r] (?: \s | --[^\n\r]*+ )*+ '",
    b"sign": rb"(?: [~!@\#^&|`?+*%<>=] | -(?!-) | /(?!\*) )",
    b"letter": rb"[A-Za-z_\x80-\xff]",
}
_TOKEN = (
    rb"""
      [(),;\[\]{}]
    | (?P<line> --[^\n\r]*+ )
    | (?P<comment> /\* )
    | (?P<string>
          ESCAPING ' (?: [^'\\]++ | \\. | '' | %(gap)b )*+ '?
        | (?: [uU]& | [bxnBXN] )? ' (?: [^']++ | '' | %(gap)b )*+ '?
        | (?P<tag> \$ (?: %(letter)b [\w\x80-\xff]*+ )? \$ )
      )
    | (?: [uU]& )? " (?: [^"]++ | "" )*+ "?
    | %(letter)b [\w$\x80-\xff]*+
    | \$ [\w\x80-\xff]++
    | 0[xob] \w++
    | (?: \d[\d_]*+ (?: \.(?!\.) [\d_]*+ )? | \.\d++ ) (?: [eE][+-]?\d++ )?
    | :: | \.\.
    # An operator ends in + or - only if it has a character that standard SQL lacks.
    | (?= %(sign)b{0,62}? [~!@\#^&|`?%%] ) %(sign)b{1,63}+
    | %(sign)b{1,63} (?<![+-])
    | \S
    """
    % _PARTS
)
# By standard_conforming_strings. With it off, a backslash escapes in every string.
_LEXERS = {
    standard: re.compile(_TOKEN.replace(b"ESCAPING", prefix), re.VERBOSE | re.DOTALL).search
    for standard, prefix in [(True, b"[eE]"), (False, b"[eEnN]?")]
}
# The strings here end at the same quote whether or not a backslash escapes, and hold no `$1`.
_LITERAL = rb"""\s*+ (?: e?' (?: [^'\\$]++ | \\[^'$] | '' )*+ ' | -?\d[\d.]*+ | null | true | false
                         | default | current_timestamp | now\(\) | gen_random_uuid\(\) )
               (?: ::\w++ )?"""
_ROW = rb"\s*+ \( %b (?: , %b )*+ \)" % (_LITERAL, _LITERAL)
_PLAIN_NAME = rb'(?: \w++ | "\w++" )'
_PARTS = {
    b"literal": _LITERAL,
    b"row": _ROW,
    b"name": _PLAIN_NAME,
    b"table": rb"(?: %b \.? ){1,2}" % _PLAIN_NAME,
    b"equal": rb"\s*+ %b \s*+ = %b \s*+" % (_PLAIN_NAME, _LITERAL),
}
# Literals or rows in the middle of a list, or plain writes that another of their kind follows.
_SKIMMED = re.compile(
    rb"""(?: , (?: %(row)b | %(literal)b ) (?=,) ){4,500}
       | (?: ; \s*+ insert \s++ into \s++ %(table)b \s*+ (?: \( (?: %(name)b [,\s]*+ )++ \) \s*+ )?
             values %(row)b (?= ; \s*+ insert \s )
           | ; \s*+ update \s++ %(table)b \s++ set \s (?: %(equal)b ,? )++
             where \s %(equal)b (?= ; \s*+ update \s )
           | ; \s*+ delete \s++ from \s++ %(table)b \s++ where \s %(equal)b (?= ; \s*+ delete \s )
         ){1,500}"""
    % _PARTS,
    re.VERBOSE | re.IGNORECASE,
).match
_COMMENT_MARK = re.compile(rb"/\*|\*/")
_NAME = re.compile(rb'[a-z_"\x80-\xff]')


class Tokens:
    """`words` are in lower case, without comments, and with `STRING` for each string.

    With `skim`, runs of literals are left out, such as the rows of a huge INSERT. That is enough to
    tell what SQL does, and never enough to rewrite Cypher.
    """

    __slots__ = ("comments", "partners", "spans", "standard_strings", "text", "words")

    def __init__(self, text: bytes, standard_strings: bool, skim: bool = False) -> None:
        self.text, self.standard_strings = text, standard_strings
        self.words: list[bytes] = []
        self.spans: list[tuple[int, int]] = []
        self.comments: list[tuple[int, bytes]] = []
        """Each `--` comment, after the index of the token before it."""
        self._read(skim)
        self.partners = _pair_brackets(self.words)

    def _read(self, skim: bool) -> None:
        text, words, spans, end = self.text, self.words, self.spans, 0
        search = _LEXERS[self.standard_strings]
        while token := search(text, end):
            start, end = span = token.span()
            if skim and token[0] in b",;" and (skimmed := _SKIMMED(text, start)):
                end = skimmed.end()
            elif (group := token.lastgroup) is None:
                words.append(token[0].lower())
                spans.append(span)
            elif group == "string":
                if tag := token["tag"]:
                    closing = text.find(tag, end)
                    end = len(text) if closing < 0 else closing + len(tag)
                words.append(STRING)
                spans.append((start, end))
            elif group == "line":
                self.comments.append((len(words) - 1, token[0]))
            else:
                end = _comment_end(text, start)

    def __getitem__(self, index: int) -> bytes:
        """The word at `index`, or nothing when that is outside the text."""
        return self.words[index] if 0 <= index < len(self.words) else b""

    def source(self, index: int) -> bytes:
        return self.text[slice(*self.spans[index])]

    def name(self, index: int) -> bytes:
        """What the server reads: a quoted name as it is, any other in lower case."""
        name = self[index]
        if name[:1] == b'"':
            name = self.source(index)[1:-1].replace(b'""', b'"')
        return name if len(name) <= MAX_NAME else name[:MAX_NAME].decode(errors="ignore").encode()

    def is_name(self, index: int) -> bool:
        return _NAME.match(self[index]) is not None

    def is_parameter(self, index: int) -> bool:
        """Whether this is `$1` or `$name`."""
        return self[index][:1] == b"$" and len(self[index]) > 1

    def parameter(self, index: int) -> int | None:
        """Which numbered parameter this token is, counted from 0, if it is one."""
        word = self[index]
        is_one = word[:1] == b"$" and word[1:].isdigit() and len(word) < 10
        return int(word[1:]) - 1 if is_one else None

    def level(self, start: int, stop: int) -> Iterator[int]:
        """The indexes of a range, without what is inside its brackets or closes them."""
        while start < stop:
            yield start
            start = (self.partners[start] if self.words[start] in OPENERS else start) + 1

    def find(self, word: bytes, start: int, stop: int) -> int:
        """The first index of a word among those of `level`, or `stop`."""
        return next((index for index in self.level(start, stop) if self.words[index] == word), stop)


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


def quoted_name(name: bytes) -> bytes:
    return b'"%b"' % name.replace(b'"', b'""')


def quoted_string(text: bytes) -> bytes:
    """A literal that means the same whatever standard_conforming_strings is."""
    return b"E'%b'" % text.replace(b"\\", b"\\\\").replace(b"'", b"''")


def slash_comment_hint(tokens: Tokens) -> str:
    """For the end of an error's message: other Cypher dialects begin a comment with `//`."""
    has_slashes = any(word.startswith(b"//") for word in tokens.words)
    return ". `//` begins no comment here: write `--` or /* */" if has_slashes else ""
