import subprocess
import sys

import pytest

from tests.core.conftest import keeping, pools, proxy, stored, tenants  # noqa: F401
from tests.driving import PROGRAMS


@pytest.fixture
def run_program():
    """Runs a file of programs/ in a new Python, which must end well. Gives what it printed."""

    def run(name, *arguments):
        command = [sys.executable, PROGRAMS / name, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=45)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
