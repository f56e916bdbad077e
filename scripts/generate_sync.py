"""Generate agensgraph_pool/_sync from agensgraph_pool/_async, or into the folder given."""

import re
import subprocess
import sys
from pathlib import Path

import unasync

ROOT = Path(__file__).parent.parent
SOURCE = ROOT / "agensgraph_pool" / "_async"
HEADER = "# Generated from _async/{name} by `make sync`. Edit that file, not this one.\n"
RENAMES = {
    "aclose": "close",
    "ainherited": "inherited",
    "tasks": "threads",
    "conninfo_attempts_async": "conninfo_attempts",
    "register_vector_async": "register_vector",
}


def generate(target: Path) -> None:
    sources = sorted(SOURCE.rglob("*.py"))
    names = {
        name for file in sources for name in re.findall(r"\b_?Async[A-Z]\w*", file.read_text())
    }
    renames = {name: name.replace("Async", "") for name in names} | RENAMES
    for stale in target.rglob("*.py"):
        stale.unlink()
    unasync.unasync_files(map(str, sources), [unasync.Rule(str(SOURCE), str(target), renames)])
    for file in target.rglob("*.py"):
        # unasync renames only a quoted annotation that is a single name.
        text = re.sub(r"(?<![A-Za-z])A?[sS]ync(?=[A-Z])", "", file.read_text())
        file.write_text(HEADER.format(name=file.relative_to(target)) + text)
    ruff = [sys.executable, "-m", "ruff"]
    options = ["--quiet", "--config", str(ROOT / "pyproject.toml"), str(target)]
    subprocess.run([*ruff, "check", "--fix-only", "--select", "I", *options], check=True)
    subprocess.run([*ruff, "format", *options], check=True)


if __name__ == "__main__":
    generate(Path(sys.argv[1]) if sys.argv[1:] else SOURCE.with_name("_sync"))
