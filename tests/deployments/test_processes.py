import ast
import inspect
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psycopg
import pytest

from agensgraph_pool import _psycopg_internals


@pytest.mark.skipif(
    sys.version_info >= (3, 13),
    reason="this Python's own locks can hang after such a fork of a process with waiting threads",
)
def test_a_fork_that_runs_no_python_hooks_is_noticed(run_program, dsn):
    assert run_program("bare_fork.py", dsn) == "served"


def test_uwsgis_master_has_no_thread_of_the_pool_when_it_forks(dsn):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        options = f"--master --processes 2 --die-on-term --need-app --http-socket fd://{descriptor}"
        command = [sys.executable, "run_uwsgi.py", *options.split(), "--module", "wsgi_app"]
        with subprocess.Popen(
            command,
            cwd=Path(__file__).parent / "programs",
            env=os.environ | {"DSN": dsn},
            pass_fds=[descriptor],
        ) as uwsgi:
            try:
                answers = [httpx.get(f"{url}/?{n}", timeout=40, trust_env=False) for n in range(4)]
            finally:
                uwsgi.terminate()
    assert [answer.text for answer in answers] == ["0", "1", "2", "3"]
    assert {answer.headers["Threads-At-Load"] for answer in answers} == {"1"}


def test_every_event_loop_that_ends_with_the_pool_open_ends(run_program, dsn):
    assert run_program("many_loops.py", dsn) == "ended"


@pytest.mark.parametrize(
    "method",
    [
        "_connection_base.BaseConnection._start_query",
        "_connection_base.BaseConnection._check_connection_ok",
        "_cursor_base.BaseCursor._convert_query",
        "_cursor_base.BaseCursor._stream_send_gen",
        "_pipeline_base.BasePipeline._sync_gen",
        "_preparing.PrepareManager.maybe_add_to_cache",
    ],
)
def test_a_psycopg_without_a_method_that_we_override_is_refused_at_import(method):
    program = f"import psycopg; del psycopg.{method}; import agensgraph_pool"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: psycopg" in done.stderr
    assert method.partition(".")[2] in done.stderr


def test_every_private_name_of_psycopgs_that_the_hooks_use_is_checked():
    tree = ast.parse(inspect.getsource(_psycopg_internals))
    fields = ("attr", "name", "id")
    used = {getattr(node, field, None) for node in ast.walk(tree) for field in fields}
    classes = (psycopg.Connection, psycopg.Cursor, psycopg.ServerCursor, psycopg.Pipeline)
    bases = {base for kind in classes for base in kind.__mro__}
    theirs = {name for base in bases for name in _psycopg_internals._names_of(base)}
    checked = {name for names in _psycopg_internals._NEEDED.values() for name in names.split()}
    assert {name for name in used & theirs if re.match("_[a-z]", name)} - checked == set()
