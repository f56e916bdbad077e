"""Extensions that wrap the app, whether they come before `init_app` or after it."""

import json

import pytest
from flask import Flask, abort, redirect
from psycopg.errors import UniqueViolation
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.middleware.proxy_fix import ProxyFix

from agensgraph_flask import get_conn, set_deadline
from tests.flask_adapter.seats import sell, sold, visit

TENANT = "SELECT current_setting('app.tenant', true)"


@pytest.fixture(params=["before", "after"])
def extended(request, make_app):
    """Gives an app, its pool, and what `extend(app)` gave."""

    def make(extend, **options):
        app = Flask(__name__)
        extension = extend(app) if request.param == "before" else None
        _, pool = make_app(app=app, **options)
        return app, pool, extend(app) if request.param == "after" else extension

    return make


@pytest.mark.parametrize(
    ("ending", "status", "stored"),
    [
        (dict, 200, [1]),
        (lambda: abort(404), 404, []),
        (lambda: abort(redirect("/", 303)), 303, []),
        (lambda: 1 / 0, 500, []),
        (lambda: sell() or {}, 500, []),
        (lambda: set_deadline(0.05) or get_conn().execute("SELECT pg_sleep(30)"), 504, []),
    ],
)
def test_flask_restful(extended, dsn, ending, status, stored):
    restful = pytest.importorskip("flask_restful")

    class Seats(restful.Resource):
        def post(self):
            return sell() or ending()

    app, _, api = extended(restful.Api)
    api.add_resource(Seats, "/")
    assert (app.test_client().post("/", buffered=True).status_code, sold(dsn)) == (status, stored)


def test_flask_restful_s_table_of_errors_gets_a_failed_commit(extended, dsn):
    restful = pytest.importorskip("flask_restful")

    class Seats(restful.Resource):
        def post(self):
            return sell() or sell() or {}

    errors = {UniqueViolation.__name__: {"status": 409}}
    app, _, api = extended(lambda app: restful.Api(app, errors=errors))
    api.add_resource(Seats, "/")
    assert (app.test_client().post("/", buffered=True).status_code, sold(dsn)) == (409, [])


def test_a_socket_io_event_borrows_for_itself_and_is_refused_the_request_s_own(extended, dsn):
    flask_socketio = pytest.importorskip("flask_socketio")
    options = {"async_mode": "threading", "async_handlers": False, "monitor_clients": False}
    app, pool, socketio = extended(lambda app: flask_socketio.SocketIO(app, **options))
    app.add_url_rule("/", view_func=lambda: sell(1) or "")
    refusals = []

    @socketio.on("connect")
    @socketio.on("sell")
    def sell_in_an_event(number=None):
        try:
            sell(9)
        except RuntimeError as error:
            refusals.append(str(error))
        pool.execute_query("INSERT INTO seat VALUES (%s)", [number or 2])

    client, url = app.test_client(), "/socket.io/?EIO=4&transport=polling"
    url += "&sid=" + json.loads(client.get(url, buffered=True).text[1:])["sid"]
    for packet in ("40", '42["sell", 3]', "1"):  # Connect, an event, and close.
        assert client.post(url, data=packet, buffered=True).status_code == 200
    assert client.get("/", buffered=True).status_code == 200
    assert sold(dsn) == [1, 2, 3]
    assert ["Socket.IO" in each for each in refusals] == [True, True]


def mounting(other):
    def mount(app):
        app.wsgi_app = DispatcherMiddleware(app.wsgi_app, {"/other": other})

    return mount


def test_a_mounted_app_is_refused_the_connection_and_the_tenant(extended, dsn, caplog):
    other = Flask("other")
    app, pool, _ = extended(mounting(other), settings=lambda request: {"app.tenant": "north"})
    other.add_url_rule("/conn", "conn", lambda: sell() or "")
    other.add_url_rule("/pool", "pool", lambda: pool.execute_query(TENANT).scalar() or "nobody")
    assert (visit(app, lambda: sell(2) or "").status_code, sold(dsn)) == (200, [2])
    get = app.test_client().get
    assert (get("/other/conn", buffered=True).status_code, sold(dsn)) == (500, [2])
    assert "an app given to init_app()" in caplog.text
    assert "north" not in get("/other/pool", buffered=True).text


@pytest.mark.parametrize(("ending", "stored"), [(lambda: "", [1]), (lambda: abort(409), [])])
def test_a_mounted_app_with_a_pool_of_its_own_has_its_transaction(
    extended, make_app, dsn, ending, stored
):
    other, _ = make_app()
    other.add_url_rule("/", view_func=lambda: sell() or ending())
    app, _, _ = extended(mounting(other))
    app.test_client().get("/other/", buffered=True)
    assert sold(dsn) == stored


def test_a_middleware_that_passes_every_request_on_changes_nothing(extended, dsn):
    app, _, _ = extended(lambda app: setattr(app, "wsgi_app", ProxyFix(app.wsgi_app)))
    assert (visit(app, lambda: sell() or "").status_code, sold(dsn)) == (200, [1])
