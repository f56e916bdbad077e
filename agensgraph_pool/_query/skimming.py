"""Passing over the rows of a huge INSERT, or a script of small ones, without tokenising them."""

import re

CHUNK = 4096

_LITERAL_PARTS = b"0123456789,.'+- \t\r\n"
# With one of these outside strings, only the lexer can tell where the strings are.
_NEEDS_LEXER = re.compile(rb'["$;]|/\*|set_config', re.IGNORECASE)
_PLAIN_WRITE = re.compile(rb"insertinto|update|deletefrom", re.IGNORECASE)
_CLASSES = re.sub(rb"\d", b"0", re.sub(rb"[A-Za-z_\x80-\xff]", b"a", bytes(range(256))))
_CALL = re.compile(rb"[A-Za-z_\x80-\xff]\(")
# f1() is not f2(), though their rows are alike once the digits have gone.
_CALL_WITH_DIGITS = re.compile(rb"(?<![\w\x80-\xff])[A-Za-z_\x80-\xff]++\d[\w\x80-\xff]*+\s*+\(")


class Skimmer:
    """Remembers what rows look like without their literals, and skips those that it has seen."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._seen: set[bytes] = set()
        self._with_calls: set[bytes] = set()

    def skip(self, start: int, between_commands: bool) -> tuple[int, list[bytes]]:
        """Where reading may go on, and the brackets that stand for what lies before that."""
        chunk = self._text[start : start + CHUNK]
        length, bare = _without_strings(chunk, b";" if between_commands else b",")
        if not length or (b"-" in bare and b"--" in bare):
            return start, []
        outline = bare.translate(None, _LITERAL_PARTS)
        if between_commands:
            rows = set(outline[:-1].split(b";"))
            if not all(map(_PLAIN_WRITE.match, rows)):
                return start, []
        else:
            rows = set(outline.split(b")")) if outline.strip(b"()") else {b"("}
        if not self._have_seen(rows, bare):
            return start, []
        opened = outline.count(b"(") - outline.count(b")")
        if b"[" in outline or b"]" in outline:
            opened += outline.count(b"[") - outline.count(b"]")
        return start + length, [b"("] * opened + [b")"] * -opened

    def _have_seen(self, rows: set[bytes], bare: bytes) -> bool:
        if not rows.isdisjoint(self._with_calls) and b"a0" in bare.translate(_CLASSES):
            rows.update(_CALL_WITH_DIGITS.findall(bare))
        if rows <= self._seen:
            return True
        if not any(map(_NEEDS_LEXER.search, rows)):
            self._seen |= rows
            self._with_calls.update(filter(_CALL.search, rows))
        return False


def _without_strings(chunk: bytes, separator: bytes) -> tuple[int, bytes]:
    """How far a chunk runs to its last separator outside strings, and that part without them."""
    if b"\\" in chunk and b"\\'" in chunk and b"\\'" in chunk.replace(b"\\\\", b""):
        return 0, b""
    pieces = chunk.split(b"'")
    outside = pieces[::2]
    length = len(chunk)
    for n in range(len(pieces) - 1, -1, -1):
        length -= len(pieces[n])
        if n % 2 == 0 and (kept := pieces[n].rfind(separator) + 1):
            return length + kept, b"'".join([*outside[: n // 2], pieces[n][:kept]])
        length -= 1
    return 0, b""
