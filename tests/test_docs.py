import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tools import page_runner

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# The modules of the dependency group `ecosystem`, which only `make test` installs.
ECOSYSTEM = re.compile(
    "No module named '(channels|debug_toolbar|django_tenants|flask_sqlalchemy|langchain_agensgraph"
    "|langgraph|litestar|mcp_agensgraph_memory|sqlmodel|strawberry)'"
)


def python(*args, cwd, dsn=""):
    return subprocess.run(
        [sys.executable, *args],
        cwd=cwd,
        env={**os.environ, "AGENSGRAPH_DSN": dsn},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
    )


@pytest.mark.cypher
@pytest.mark.parametrize("page", list(filter(page_runner.blocks, PAGES)), ids=lambda p: p.name)
def test_the_examples_on_a_page_run(page, dsn, tmp_path):
    done = python("-P", page_runner.__file__, page, cwd=tmp_path, dsn=dsn)
    if missing := ECOSYSTEM.search(done.stdout):
        pytest.skip(f"the rest of {page.name} needs {missing[1]}")
    if 'extension "vector" is not available' in done.stdout:
        pytest.skip(f"the rest of {page.name} needs an AgensGraph with pgvector")
    assert done.returncode == 0, done.stdout


@pytest.mark.cypher
def test_the_tests_shown_in_the_manual_pass_in_a_project_of_their_own(dsn, tmp_path):
    blocks = page_runner.blocks(ROOT / "docs/testing.md")
    sources = [source for language, _, source in blocks if language == "python"]
    (tmp_path / "test_manual.py").write_text("\n".join(sources))
    (tmp_path / "pytest.ini").write_text("[pytest]\nagensgraph_graph = moviekb\n")
    done = python("-m", "pytest", "-pno:faker", "-pno:langsmith_plugin", cwd=tmp_path, dsn=dsn)
    assert done.returncode == 0, done.stdout


SETUP = """
```python
import asyncio
loop = await asyncio.sleep(0, asyncio.get_running_loop())
```
<!-- not run -->
```python
a fragment
```
"""


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("block", "passes"),
    [
        ("pycon\n>>> await asyncio.sleep(0, asyncio.get_running_loop() is loop)\nTrue", True),
        ("pycon\n>>> 1 / 0\nTraceback (most recent call last):\nZeroDivisionError: ...", True),
        ("pycon\n>>> 1 / 1\nTraceback (most recent call last):\nZeroDivisionError: ...", False),
        ("pycon\n>>> 1 + 1\n3", False),
        ("python\nassert await asyncio.sleep(0)", False),
    ],
)
def test_a_page_passes_only_if_its_examples_are_right(tmp_path, block, passes):
    (tmp_path / "page.md").write_text(f"{SETUP}\n```{block}\n```\n")
    done = python("-P", page_runner.__file__, "page.md", cwd=tmp_path)
    assert (done.returncode == 0) == passes, done.stdout
