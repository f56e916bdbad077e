"""To run some of Django's share by hand: `CONTRACT_DJANGO=1 pytest -p no:django tests/contract`."""

import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def test_django_keeps_the_contract():
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    options = ["-q", "-rfE", "--tb=short", "-p", "no:django", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, HERE],
        cwd=HERE.parents[1],
        env=env | {"CONTRACT_DJANGO": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
