"""Sends requests to an app: by calling it, or from wrk to a real server."""

import asyncio
import os
import pickle
import socket
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from time import sleep
from typing import Any
from wsgiref.util import setup_testing_defaults

import msgspec
from starlette.applications import Starlette

from . import drivers
from .clients import Ask, AsyncAsk, Setup
from .harness import Figures, Lab, Round, WrongAnswer
from .jobs import Call, Rows, person

MakeApp = Callable[[Setup], Any]

HERE = Path(__file__).parent
HOST = "127.0.0.1"
UVICORN = "uvicorn --factory benchmarks.web:served_app --host {} --port {} --no-access-log"
GUNICORN = "gunicorn benchmarks.web:served_app() --bind {}:{} --threads 8 --no-control-socket"
_REQUEST = {
    "type": "http",
    "asgi": {"version": "3.0", "spec_version": "2.4"},
    "http_version": "1.1",
    "method": "GET",
    "scheme": "http",
    "root_path": "",
    "query_string": b"",
    "headers": [(b"host", HOST.encode())],
}


def _rows(status: int, body: bytes) -> Rows:
    if status != 200:
        raise WrongAnswer.of(status, 200)
    return [msgspec.json.decode(body).values()]


def called(make: MakeApp, lab: Lab, **options: Any) -> Any:
    """The speed of requests with no server and no client library in between."""

    def client(setup: Setup) -> Any:
        app = make(setup)
        return _asgi(app) if isinstance(app, Starlette) else nullcontext(_wsgi(app))

    return drivers.speed(client, lab, **options)


@asynccontextmanager
async def _asgi(app: Starlette) -> AsyncIterator[AsyncAsk]:
    async def ask(call: Call) -> Rows:
        async def receive() -> Any:
            # Like a client that stays connected, it says nothing after its empty body.
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Any) -> None:
            sent.append(message)

        unread, sent = [{"type": "http.request"}], list[Any]()
        await app({**_REQUEST, "path": f"/people/{call.params[0]}", "state": {}}, receive, send)
        return _rows(sent[0]["status"], sent[1]["body"])

    async def tell(event: str) -> None:
        events.put_nowait({"type": f"lifespan.{event}"})
        if (await replies.get())["type"] != f"lifespan.{event}.complete":
            await lifespan

    events, replies = asyncio.Queue[Any](), asyncio.Queue[Any]()
    lifespan = asyncio.create_task(app({"type": "lifespan", "state": {}}, events.get, replies.put))
    await tell("startup")
    try:
        yield ask
    finally:
        await tell("shutdown")
        await lifespan


def _wsgi(app: Any) -> Ask:
    def ask(call: Call) -> Rows:
        started: list[str] = []
        request = {**environ, "PATH_INFO": f"/people/{call.params[0]}"}
        response = app(request, lambda status, *_: started.append(status))
        body = b"".join(response)
        response.close()
        return _rows(int(started[0][:3]), body)

    environ: dict[str, Any] = {}
    setup_testing_defaults(environ)
    return ask


def served_app() -> Any:
    """What the server of `served()` loads."""
    return pickle.loads(bytes.fromhex(os.environ["BENCHMARK_APP"]))()


@contextmanager
def served(make: MakeApp, lab: Lab, server: str) -> Iterator[Round]:
    """One worker under 32 connections from wrk, which compares each body with the right one."""

    def play() -> Figures:
        command = f"wrk -t1 -c32 -d1s -s wrk.lua http://{HOST}:{port}/people/7 --".split()
        output = subprocess.check_output([*command, body], cwd=HERE)
        requests, bad, took, p50, p99 = map(float, output.splitlines()[-1].split())
        if bad:
            raise WrongAnswer(f"{bad:.0f} of {requests:.0f} requests")
        return {"µs": took / requests, "µs p50": p50, "µs p99": p99}

    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", *server.format(HOST, port).split(), "--log-level", "error"]
    app = pickle.dumps(partial(make, Setup(lab.dsn))).hex()
    with subprocess.Popen(command, cwd=HERE.parent, env=os.environ | {"BENCHMARK_APP": app}) as run:
        try:
            body = _first_answer(run, port)
            yield play
        finally:
            run.terminate()


def _first_answer(server: subprocess.Popen[bytes], port: int) -> bytes:
    while server.poll() is None:
        with suppress(ConnectionError), closing(HTTPConnection(HOST, port, timeout=60)) as client:
            client.request("GET", "/people/7")
            response = client.getresponse()
            (row,) = _rows(response.status, body := response.read())
            if tuple(row) != person(7):
                raise WrongAnswer.of(tuple(row), person(7))
            return body
        sleep(0.05)
    raise RuntimeError(f"the web server ended with status {server.returncode}")
