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
from tests.driving import PROGRAMS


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
def test_a_psycopg_without_a_method_that_we_override_is_refused_at_import(run_program, method):
    error = run_program("import_without.py", "agensgraph_pool", f"psycopg.{method}")
    assert error.startswith("psycopg") and method.partition(".")[2] in error


def test_a_libpq_that_cannot_cancel_fails_the_import(run_program, monkeypatch):
    monkeypatch.setenv("PSYCOPG_IMPL", "python")  # Which takes the system's libpq.
    if not 0 < int(run_program("libpq_version.py")) < 170000:
        pytest.skip("the system has no libpq before 17")
    assert "needs libpq 17" in run_program("import_without.py", "agensgraph_pool")


def test_without_opentelemetry_the_import_names_the_extra(run_program):
    error = run_program("import_without.py", "agensgraph_pool.metrics", "opentelemetry")
    assert "agensgraph-pool[otel]" in error


def test_a_program_loads_no_opentelemetry_and_exits_quietly_with_its_pool_open(dsn):
    command = [sys.executable, PROGRAMS / "never_closes.py", dsn]
    done = subprocess.run(command, capture_output=True, timeout=60)
    assert (done.stdout, done.stderr) == (b"[(1,)] False\n", b"")


def test_every_private_name_of_psycopgs_that_we_use_is_checked():
    tree = ast.parse(inspect.getsource(_psycopg_internals))
    fields = ("attr", "name", "id")
    used = {getattr(node, field, None) for node in ast.walk(tree) for field in fields}
    classes = (psycopg.Connection, psycopg.Cursor, psycopg.ServerCursor, psycopg.Pipeline)
    bases = {base for kind in classes for base in kind.__mro__}
    theirs = {name for base in bases for name in _psycopg_internals._names_of(base)}
    checked = {name for names in _psycopg_internals._NEEDED.values() for name in names.split()}
    assert {name for name in used & theirs if re.match("_[a-z]", name)} - checked == set()
