import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.mark.tooling
@pytest.mark.parametrize(
    "command", [["mypy"], ["pyright", "--pythonpath", sys.executable]], ids=lambda it: it[0]
)
def test_the_connection_is_typed(command):
    pytest.importorskip(command[0])
    done = subprocess.run(
        [sys.executable, "-m", *command, HERE / "typed_use.py"],
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
