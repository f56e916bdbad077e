"""Serving an app with real gunicorn."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx


@contextmanager
def gunicorn(arguments, folder, dsn, log):
    """Gives a client and the master's process. `log` is the path of a file for its errors."""
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as errors:
        fd, port = listener.fileno(), listener.getsockname()[1]
        master = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", "--bind", f"fd://{fd}", *arguments.split()],
            cwd=folder,
            env={**os.environ, "AGENSGRAPH_DSN": dsn, "HOME": str(log.parent)},
            pass_fds=[fd],
            stderr=errors,
        )
    options = {"timeout": 60, "trust_env": False, "headers": {"Connection": "close"}}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client:
            yield client, master
    finally:
        master.terminate()
        master.wait(60)
