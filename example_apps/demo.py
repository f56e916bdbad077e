"""Start a database, load the cinema, and serve it on loopback until Ctrl-C."""

import argparse
import logging
import os
import secrets
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from importlib import import_module
from threading import Lock
from typing import Any

import psycopg
import uvicorn
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from agensgraph_pool import NullConnectionPool
from agensgraph_pool.testing import Server, ServerError

HOST = "127.0.0.1"
OUTAGE_SECONDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="make demo ARGS=", description=__doc__)
    parser.add_argument(
        "--framework", choices=["fastapi", "starlette", "django"], default="fastapi"
    )
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free port")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    logging.getLogger("agensgraph_pool").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt), listen(arguments.port) as listener:
            serve(arguments.framework, listener)
    except (psycopg.Error, ServerError, ValueError) as error:
        sys.exit(f"The demo cannot use its database: {error}")


def listen(port: int) -> socket.socket:
    try:
        return socket.create_server((HOST, port))
    except (OSError, OverflowError) as error:
        sys.exit(f'Cannot listen on port {port}: {error}. Try: make demo ARGS="--port 0"')


def serve(framework: str, listener: socket.socket) -> None:
    with ExitStack() as stack:
        given = os.environ.get("AGENSGRAPH_DSN")
        server = None if given else stack.enter_context(Server())
        dsn = server.dsn if server else str(given)
        # The apps read their settings when imported, as they would in production.
        os.environ["AGENSGRAPH_DSN"] = dsn
        os.environ["CINEMA_GRAPH"] = "moviekb" if has_cypher(dsn) else ""
        os.environ["CINEMA_PASSWORD"] = secrets.token_hex(6)
        app = set_up_django(dsn) if framework == "django" else set_up_asgi(framework, dsn)
        config = uvicorn.Config(
            Controls(app, server),
            lifespan="off" if framework == "django" else "on",
            log_level="warning",
        )
        print(what_to_try(framework, listener.getsockname()[1], server), flush=True)
        WebServer(config).run([listener])


def has_cypher(dsn: str) -> bool:
    with NullConnectionPool(dsn) as pool, pool.connection() as conn:
        return conn.info.parameter_status("agversion") is not None


def set_up_asgi(framework: str, dsn: str) -> Any:
    import_module("example_apps.cinema.load").load(dsn)
    return import_module(f"example_apps.{framework}_app").app


def set_up_django(dsn: str) -> Any:
    from django.contrib.auth import get_user_model
    from django.core.management import call_command

    from agensgraph_django import connection

    # In a schema of its own, so that another Django project's users and migrations stay apart.
    with NullConnectionPool(dsn) as pool:
        pool.execute_query("CREATE SCHEMA IF NOT EXISTS cinema_demo_django")
    options = f"{conninfo_to_dict(dsn).get('options', '')} -c search_path=cinema_demo_django"
    os.environ["AGENSGRAPH_DSN"] = make_conninfo(dsn, options=options)
    os.environ["DJANGO_SETTINGS_MODULE"] = "example_apps.django_app.settings"
    import_module("django").setup()
    call_command("migrate", verbosity=0)
    manager, _ = get_user_model().objects.get_or_create(
        username="manager", is_staff=True, is_superuser=True
    )
    manager.set_password(os.environ["CINEMA_PASSWORD"])
    manager.save()
    connection.close()
    connection.close_pool()  # It opened before the graph existed. The site gets a new one.
    return import_module("example_apps.django_app.asgi").application


class WebServer(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up first: uvicorn waits for every response, and a page's live seats never end."""
        for connection in list(self.server_state.connections):
            connection.transport.close()
        await super().shutdown(sockets)


class Controls:
    """Adds /demo/restart to an app, if its database is the demo's own."""

    def __init__(self, app: ASGIApp, server: Server | None) -> None:
        self.app, self.server, self.restarting = app, server, Lock()
        self.route = Route("/demo/restart", self.restart, methods=["GET", "POST"])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.route if scope.get("path") == self.route.path else self.app
        await app(scope, receive, send)

    def restart(self, request: Request) -> Response:
        if self.server is None:
            return JSONResponse({"detail": "The demo restarts no database but its own."}, 403)
        if request.method == "POST":
            with self.restarting:
                self.server.stop()
                time.sleep(OUTAGE_SECONDS)
                self.server.start()
        return JSONResponse({"outage_seconds": OUTAGE_SECONDS})


def what_to_try(framework: str, port: int, server: Server | None) -> str:
    url, password = f"http://{HOST}:{port}", os.environ["CINEMA_PASSWORD"]
    database = "a throwaway database" if server else "the database in AGENSGRAPH_DSN"
    lines = [f"The cinema is open at {url} ({framework}, on {database}).", ""]
    if os.environ["CINEMA_GRAPH"]:
        lines += [
            f"  curl '{url}/films?q=tide'",
            f"  curl '{url}/path?start=Ada+Verne&end=Lark+Emberlin'",
        ]
    else:
        lines += [import_module("example_apps.cinema").NO_GRAPH, ""]
    lines += [f"  curl {url}/screenings"]
    if framework == "django":
        lines += [f"  Log in at {url}/admin/ as manager, with the password {password}"]
    else:
        login = f'{{"name": "manager", "password": "{password}"}}'
        lines += [
            f"  curl -X POST {url}/screenings/1/seats/7",
            f"  curl {url}/login -H 'Content-Type: application/json' -d '{login}'",
            f"  curl {url}/ready",
        ]
    lines += [f"  curl {url}/stats"]
    if server:
        lines += [f"  curl -X POST {url}/demo/restart    # or use the button on the page"]
    return "\n".join([*lines, "", "Ctrl-C stops it."])


if __name__ == "__main__":
    main()
