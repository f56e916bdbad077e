import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.driving import PROGRAMS


@pytest.mark.parametrize("when", ["first", "after_import", "after_use"])
def test_gevent_works_whenever_it_patches(run_program, dsn, proxy, when):
    proxy.silence()
    assert run_program("under_gevent.py", when, dsn, proxy.dsn) == "served"


@pytest.mark.parametrize("when", ["first", "after_import"])
def test_eventlet_is_refused_at_once_with_the_reason(run_program, dsn, when):
    assert "eventlet" in run_program("under_eventlet.py", when, dsn)


def test_gunicorn_with_gevent_workers_and_a_preloaded_pool(dsn):
    def fetch(number):
        return client.get(f"http://127.0.0.1:{port}/?{number}").text

    with socket.create_server(("127.0.0.1", 0)) as listener, httpx.Client(timeout=40) as client:
        port, descriptor = listener.getsockname()[1], listener.fileno()
        options = f"-k gevent --preload --workers 2 --graceful-timeout 2 --bind fd://{descriptor}"
        command = [sys.executable, "-m", "gunicorn", *options.split(), "wsgi_app"]
        environment = os.environ | {"DSN": dsn}
        with subprocess.Popen(
            command, cwd=PROGRAMS, env=environment, pass_fds=[descriptor]
        ) as gunicorn:
            try:
                with ThreadPoolExecutor(12) as threads:
                    assert list(threads.map(fetch, range(60))) == [str(n) for n in range(60)]
            finally:
                gunicorn.terminate()
