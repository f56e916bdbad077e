"""Running `project/` under a real server."""

import socket
from contextlib import contextmanager

import httpx
import pytest

GUNICORN = "-m gunicorn --no-control-socket "
SERVERS = {
    "gunicorn": GUNICORN + "--preload --workers 1 --threads 16 --bind fd://{fd} serving:wsgi()",
    "recycling gunicorn": GUNICORN + "--max-requests 1 --bind fd://{fd} "
    "django.core.wsgi:get_wsgi_application()",
    "uvicorn": "-m uvicorn --factory --fd {fd} serving:asgi",
    "channels": "-m uvicorn --fd {fd} box.consumers:application",
    "gevent": GUNICORN + "-k gevent --bind fd://{fd} serving:wsgi()",
    "gevent after preload": GUNICORN + "-k gevent --preload --bind fd://{fd} serving:wsgi()",
    "uwsgi": "run_uwsgi.py --master --processes 4 --die-on-term --need-app "
    "--http-socket fd://{fd} --module serving:wsgi()",
}

each_server = pytest.mark.parametrize("name", ["gunicorn", "uvicorn"])


@contextmanager
def serving(project, name, **options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        process = project.start(*SERVERS[name].format(fd=fd).split(), pass_fds=[fd], **options)
    try:
        headers = {"Connection": "close"}
        with httpx.Client(base_url=url, timeout=60, trust_env=False, headers=headers) as client:
            yield client
    finally:
        process.terminate()
        process.wait()


def run(client, *queries, view="/run", **params):
    return client.get(view, params={"q": queries, **params})
