import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

ROOT = Path(__file__).parents[2]


class Demo:
    """The program that `make demo` runs."""

    def __init__(self, log, framework, dsn, port=0):
        self.framework, self.log = framework, log
        command = ["-m", "example_apps.demo", "--framework", framework, "--port", str(port)]
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [sys.executable, *command],
                cwd=ROOT,
                env={**os.environ, "AGENSGRAPH_DSN": dsn},
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                # A background job inherits an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def await_opening(self):
        self.banner = ""
        while "Ctrl-C" not in self.banner:
            line = self.process.stdout.readline()
            assert line, self.log.read_text()
            self.banner += line
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.banner)[0]
        self.password = re.search(r"password\W+(\w+)", self.banner)[1]
        self.client = httpx.Client(
            base_url=self.url,
            timeout=60,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
            # Threads share this client. httpx may give an idle connection to one thread while
            # another closes it as surplus, so no connection is left idle.
            headers={"Connection": "close"},
        )
        self.client.headers["X-CSRFToken"] = self.client.get("/").cookies.get("csrftoken", "")

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()
            self.process.stdout.close()


def starter(tmp_path_factory):
    with ExitStack() as running:

        def start(framework="fastapi", dsn="", port=0, wait=True):
            demo = Demo(tmp_path_factory.mktemp("demo") / "log", framework, dsn, port)
            running.callback(demo.stop)
            if wait:
                demo.await_opening()
            return demo

        yield start


start_demo = pytest.fixture(starter, name="start_demo")
start_shared_demo = pytest.fixture(starter, name="start_shared_demo", scope="module")


@pytest.fixture(scope="module", params=["fastapi", "starlette", "django"])
def cinema(request, server, start_shared_demo):
    dsn = server.create_database()
    demo = start_shared_demo(request.param, dsn)
    demo.dsn = dsn
    yield demo
    demo.stop()
    server.drop_database(dsn)
