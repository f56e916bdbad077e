import asyncio
import os
import socket
import subprocess
import sys
from itertools import count
from pathlib import Path

import httpx
import pytest

from tests.asgi.serving import sleepers, sold, until
from tests.driving import ask, backends, eventually

pytestmark = pytest.mark.anyio

CONNECTIONS = 8


@pytest.fixture
def uvicorn(own_server):
    ask(own_server.dsn, "CREATE TABLE seat (number int)")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["uvicorn", "box_office:app", "--workers=2", f"--fd={listener.fileno()}"]
        process = subprocess.Popen(
            [sys.executable, "-m", *command, "--no-access-log"],
            cwd=Path(__file__).parent,
            env=os.environ | {"AGENSGRAPH_DSN": own_server.dsn},
            pass_fds=[listener.fileno()],
        )
        try:
            eventually(lambda: backends(own_server.dsn) == CONNECTIONS, 60)
            yield process, f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.terminate()
            process.wait(60)


@pytest.fixture
async def client(uvicorn):
    async with httpx.AsyncClient(base_url=uvicorn[1], timeout=90, trust_env=False) as client:
        yield client


async def test_a_restart_under_load_fails_only_what_was_in_flight(client, own_server):
    numbers, statuses, done = count(), {}, asyncio.Event()

    async def buy(kind):
        while not done.is_set():
            number = next(numbers)
            statuses[number] = (await client.post(f"/{kind}/{number}")).status_code

    buyers = asyncio.gather(*map(buy, ["async", "sync"] * 16))
    await until(lambda: len(statuses) > 100)
    await asyncio.to_thread(own_server.restart)
    at_restart = len(statuses)
    await until(lambda: len(statuses) > at_restart + 100)
    done.set()
    await buyers

    stored = sold(own_server.dsn)
    given = {code: {n for n in statuses if statuses[n] == code} for code in (200, 500, 503)}
    assert len(statuses) - len(given[200]) == len(given[500] | given[503]) <= CONNECTIONS
    assert len(stored) == len(set(stored))
    assert given[200] <= set(stored) <= given[200] | given[500]


async def test_a_disconnect_stops_a_get_and_a_shutdown_stops_nothing(client, uvicorn, own_server):
    dsn = own_server.dsn
    for kind in ("async", "sync"):
        request = asyncio.create_task(client.get(f"/{kind}?seconds=50"))
        await until(lambda: sleepers(dsn))
        request.cancel()
        await until(lambda: not sleepers(dsn))

    request = asyncio.create_task(client.post("/async?seconds=2"))
    await until(lambda: sleepers(dsn))
    uvicorn[0].terminate()
    assert ((await request).status_code, sold(dsn)) == (200, [-1])
    await until(lambda: backends(dsn) == 0)
