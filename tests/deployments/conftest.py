import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.conftest import keeping, pools, proxy, stored, tenants  # noqa: F401

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture
def run_program():
    """Runs a file of programs/ in a new Python, which must end well. Gives what it printed."""

    def run(name, *arguments):
        command = [sys.executable, PROGRAMS / name, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=45)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
