import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.driving import ask, backends, eventually


def test_preloaded_workers_keep_tenants_and_transactions_apart(dsn, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w") as log:
        options = f"--preload --workers 2 --threads 4 --bind fd://{listener.fileno()}"
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", *options.split(), "box_office:app"],
            cwd=Path(__file__).parent,
            env={**os.environ, "AGENSGRAPH_DSN": dsn, "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
            stderr=log,
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    client = httpx.Client(
        base_url=url, timeout=60, trust_env=False, headers={"Connection": "close"}
    )
    try:
        with client, ThreadPoolExecutor(16) as buyers:
            answers = list(buyers.map(lambda n: client.post(f"/seats/{n}?tenant=t{n}"), range(100)))
    finally:
        server.terminate()
        assert server.wait(60) == 0
    assert [answer.text for answer in answers[::2]] == [f"t{n} True" for n in range(0, 100, 2)]
    assert {answer.status_code for answer in answers[1::2]} == {409}
    assert ask(dsn, "SELECT array_agg(number ORDER BY number) FROM seat") == [*range(0, 100, 2)]
    assert "Traceback" not in (tmp_path / "log").read_text()
    eventually(lambda: backends(dsn) == 0)
