"""Where the servers' programs are installed."""

import os
import shutil
from pathlib import Path

from ._process import ServerError


def find_server_programs() -> Path:
    """The directory of AgensGraph's programs, else that of the system's PostgreSQL."""
    on_path = [Path(found).resolve() for found in map(shutil.which, ("ag_ctl", "pg_ctl")) if found]
    # Debian keeps each major version in a directory of its own, off PATH.
    debian = sorted(Path("/usr/lib/postgresql").glob("[1-9][0-9]/bin/pg_ctl"), reverse=True)
    for program in on_path + debian:
        if program.with_name("postgres").exists():
            return program.parent
    raise ServerError(
        "no database server is installed: put AgensGraph's bin directory (with ag_ctl) on PATH, "
        "or install PostgreSQL (apt install postgresql)"
    )


def find_pgbouncer() -> Path:
    # An ordinary user's PATH leaves out /usr/sbin.
    found = shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    if found is None:
        raise ServerError("pgbouncer is not on PATH: install it (apt install pgbouncer)")
    return Path(found).resolve()
