"""The files of a new cluster, copied from a template because `initdb` is slow."""

import functools
import os
import signal
from pathlib import Path

from ._process import Process

SUPERUSER = "postgres"


def create_cluster(process: Process, programs: Path, password: str | None) -> None:
    """Make the directory `data` in the directory of `process`."""
    process.run("cp", "-pR", _template(programs, password, os.getpid()), "data")


# A forked child makes its own template, since its parent's is deleted when the parent ends.
@functools.cache
def _template(programs: Path, password: str | None, pid: int) -> Path:
    process = Process(signal.SIGTERM)
    options = ["--pgdata=data", "--encoding=UTF8", "--no-locale", "--no-sync", "--auth=trust"]
    if password:
        password_file = process.write("password", password)
        options += ["--auth=scram-sha-256", f"--pwfile={password_file}"]
    process.run(programs / "initdb", *options, "--username", SUPERUSER)
    return process.directory / "data"
