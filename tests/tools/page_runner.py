"""Runs the examples of one Markdown page, top to bottom in one namespace: page_runner.py PAGE."""

import ast
import asyncio
import doctest
import inspect
import io
import os
import re
import sys
import textwrap
import traceback
import types
from contextlib import redirect_stdout
from pathlib import Path
from urllib.parse import urlencode

from psycopg.conninfo import conninfo_to_dict

FENCE = re.compile(
    r"(?P<not_run><!-- not run -->\s*?)?^ *(?P<fence>`{3,})(?P<language>\w*)[^\n]*\n"
    r"(?P<source>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


def blocks(page):
    """Each block to run, as its language, the number of lines above it, and its source."""
    text = page.read_text(encoding="utf-8")
    return [
        (
            each["language"],
            text.count("\n", 0, each.start("source")),
            textwrap.dedent(each["source"]),
        )
        for each in FENCE.finditer(text)
        if each["language"] in ("python", "pycon") and not each["not_run"]
    ]


class Page:
    def __init__(self, path, loop):
        self.path = path
        self.loop = loop
        # Frameworks look a class or a function up by the name of its module.
        self.module = sys.modules["page"] = types.ModuleType("page")

    def run_python(self, offset, source, mode="exec"):
        code = compile("\n" * offset + source, self.path, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        outcome = eval(code, vars(self.module))
        if code.co_flags & inspect.CO_COROUTINE:
            self.loop.run(outcome)

    def run_pycon(self, offset, source):
        checker = doctest.OutputChecker()
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        for example in doctest.DocTestParser().get_examples(source):
            line = offset + example.lineno
            got = self.output_of(line, example)
            if not checker.check_output(example.exc_msg or example.want, got, flags):
                sys.exit(
                    f"{self.path}:{line + 1}\n{checker.output_difference(example, got, flags)}"
                )

    def output_of(self, offset, example):
        try:
            with redirect_stdout(io.StringIO()) as output:
                self.run_python(offset, example.source, "single")
        except Exception as error:
            if example.exc_msg is None:
                raise
            return "".join(traceback.format_exception_only(error))
        return output.getvalue()


if __name__ == "__main__":
    path = Path(sys.argv[1])
    query = conninfo_to_dict(os.environ["AGENSGRAPH_DSN"]) | {"graph": "moviekb"}
    os.environ["DATABASE_URL"] = f"postgresql+agensgraph_pool://?{urlencode(query)}"
    with asyncio.Runner() as loop:
        page = Page(path, loop)
        for language, offset, source in blocks(path):
            {"python": page.run_python, "pycon": page.run_pycon}[language](offset, source)
