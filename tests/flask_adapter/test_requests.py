"""What is Flask's own. The rules that every adapter keeps are tested in `tests/contract`."""

import inspect
import time
from contextlib import suppress
from datetime import date

import flask
import psycopg
import pytest
from flask import Flask, abort, g, jsonify, redirect, request, stream_with_context
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from agensgraph_flask import get_conn, get_deadline, init_app, may_have_committed, set_deadline
from agensgraph_pool import AsyncConnectionPool, ConnectionPool, errors
from agensgraph_pool.scope import current_scope
from agensgraph_pool.testing import Proxy
from agensgraph_sqlalchemy import session_on
from tests.driving import value
from tests.flask_adapter.seats import sell, sold, visit

TENANT = "SELECT current_setting('app.tenant', true)"
TAKES_CONTEXT = "ctx" in inspect.signature(Flask.dispatch_request).parameters
"""From Flask 3.2."""


class Base(DeclarativeBase):
    pass


class Seat(Base):
    __tablename__ = "seat"
    number: Mapped[int] = mapped_column(primary_key=True)


@pytest.mark.parametrize("where", ["view", "before_request"])
@pytest.mark.parametrize(
    ("ending", "status", "stored"),
    [
        (lambda: redirect("/", 303), 303, [1]),
        (lambda: abort(redirect("/", 303)), 303, []),
        (lambda: abort(404), 404, []),
        (lambda: ("", 400), 400, []),
    ],
)
def test_a_returned_redirect_commits_and_an_abort_does_not(
    make_app, dsn, where, ending, status, stored
):
    app, _ = make_app()
    app.before_request(lambda: sell() or (ending() if where == "before_request" else None))
    assert (visit(app, ending).status_code, sold(dsn)) == (status, stored)


def test_a_view_that_returns_nothing_commits_nothing(make_app, dsn):
    assert (visit(make_app()[0], sell).status_code, sold(dsn)) == (500, [])


def test_a_signal_s_receiver_that_raises_commits_nothing(make_app, dsn):
    app, _ = make_app()
    with flask.request_started.connected_to(lambda _: sell() or abort(redirect("/", 303)), app):
        assert (visit(app, lambda: "").status_code, sold(dsn)) == (303, [])


def test_a_session_interface_and_a_teardown_function_can_use_the_connection(make_app, dsn):
    class Sessions(flask.sessions.SecureCookieSessionInterface):
        def open_session(self, app, request):
            sell(1)
            return self.session_class()

        def save_session(self, *args):
            sell(3)

    app, _ = make_app()
    app.session_interface = Sessions()
    app.teardown_request(lambda error: sell(4))
    assert (visit(app, lambda: sell(2) or "").status_code, sold(dsn)) == (200, [1, 2, 3, 4])


def test_the_steps_of_a_request_that_a_view_runs_by_hand_do_not_commit_it(make_app, dsn):
    app, _ = make_app()
    app.add_url_rule("/inner", "inner", lambda: sell(2) or "")

    def view():
        with app.test_request_context("/inner") as context:
            app.dispatch_request(*[context] * TAKES_CONTEXT)
        return "", 400

    assert (visit(app, view).status_code, sold(dsn)) == (400, [])


def test_the_commit_and_the_return_come_before_the_status_line(make_app, dsn):
    app, pool = make_app()
    conns, seen = [], []
    app.add_url_rule("/", view_func=lambda: conns.append(get_conn()) or sell() or "")
    with app.test_request_context():
        environ = request.environ
    body = app(environ, lambda *_: seen.append((sold(dsn), pool.connections_lent)))
    assert seen == [([1], 0)] and current_scope() is None
    body.close()
    with pytest.raises(errors.ReleasedConnection):
        conns[0].execute("SELECT 1")


@pytest.mark.parametrize("handled", [500, psycopg.errors.UniqueViolation])
def test_no_later_hook_makes_a_failed_commit_a_success(make_app, dsn, handled):
    app, _ = make_app()
    app.after_request(lambda response: app.make_response((response.data, 200)))
    app.register_error_handler(handled, lambda error: ("Sorry", 409))
    response = visit(app, lambda: sell() or sell() or "sold twice")
    assert (response.status_code, response.text, sold(dsn)) == (500, "Sorry", [])


def test_an_exception_that_leaves_flask_rolls_back(make_app, dsn):
    app, _ = make_app()
    app.testing = True
    with pytest.raises(ZeroDivisionError):
        visit(app, lambda: sell() or 1 / 0)
    assert sold(dsn) == []


@pytest.mark.parametrize("where", ["view", "pool", "after_request"])
def test_a_spent_deadline_is_a_504_that_a_catch_all_does_not_hide(make_app, caplog, where):
    app, pool = make_app(deadline=0.3)
    app.register_error_handler(Exception, lambda error: ("caught", 500))

    def sleep():
        (pool if where == "pool" else get_conn()).execute_query("SELECT pg_sleep(60), 'secret'")

    if where == "after_request":
        app.after_request(lambda response: sleep() if response.status_code == 200 else response)
    response = visit(app, (lambda: "") if where == "after_request" else sleep, "/?secret")
    assert response.json == {"detail": "The database did not answer in time."}
    assert response.status_code == 504
    assert "GET / answered 504" in caplog.text and "secret" not in caplog.text


def test_a_busy_pool_is_a_503_unless_the_app_has_a_handler(make_app):
    app, pool = make_app(size=1, deadline=0.2)
    other, other_pool = make_app(size=1, deadline=0.2)
    other.register_error_handler(errors.PoolTimeout, lambda error: ("", 429))
    with pool.connection(), other_pool.connection():
        response = visit(app, sell)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "1")
        assert visit(other, sell).status_code == 429


@pytest.mark.parametrize(("commits", "status"), [(False, 503), (True, 500)])
def test_a_lost_connection_invites_a_retry_only_if_nothing_is_stored(
    make_app, dsn, commits, status
):
    def view():
        if commits:
            pool.execute_query("INSERT INTO seat VALUES (2)")
        assert may_have_committed() == commits
        sell()
        proxy.cut()
        sell(3)

    with Proxy(dsn) as proxy:
        app, pool = make_app(proxy.dsn)
        response = visit(app, view)
    assert (response.status_code, "was lost" in response.text) == (status, True)
    assert sold(dsn) == [2] * commits


def test_a_view_can_take_a_longer_budget(make_app):
    def view():
        conn = get_conn()
        set_deadline(60)
        conn.execute("SELECT pg_sleep(0.6)")
        return {"budget": get_deadline().total}

    assert visit(make_app(deadline="0.5")[0], view).json == {"budget": 60}


def test_each_statement_of_a_stream_has_the_whole_budget(make_app):
    def rows():
        for number in range(4):
            yield str(value(get_conn(), "SELECT %s FROM pg_sleep(0.3)", [number]))
            assert pool.connections_lent == 0

    app, pool = make_app(deadline=1)
    assert visit(app, lambda: rows()).text == "0123"


@pytest.mark.parametrize("wrap", [iter, stream_with_context])
@pytest.mark.parametrize("borrows_first", [False, True])
def test_a_stream_keeps_the_tenant(make_app, wrap, borrows_first):
    def rows():
        yield pool.execute_query(TENANT).records[0][0]
        yield value(get_conn(), TENANT)

    def view():
        g.tenant = request.args["tenant"]
        if borrows_first:
            get_conn().execute("SELECT 1")
        return wrap(rows())

    app, pool = make_app(settings=lambda request: {"app.tenant": g.tenant})
    app.add_url_rule("/", view_func=view)
    north, south = (app.test_client().get(f"/?tenant={name}") for name in ("north", "south"))
    assert (south.text, north.text) == ("southsouth", "northnorth")
    assert not pool.execute_query(TENANT).records[0][0]


def test_a_stream_keeps_what_the_view_set_locally(make_app):
    def view():
        get_conn().execute("SET LOCAL app.tenant = 'north'")
        return (name for (name,) in get_conn().stream(TENANT))

    assert visit(make_app()[0], view).text == "north"


def test_a_stream_that_is_abandoned_gives_its_connection_back(make_app):
    app, pool = make_app()
    query = "SELECT generate_series(1, 10000)::text"
    app.add_url_rule("/", view_func=lambda: (n for (n,) in get_conn().stream(query, size=10)))
    with app.test_client().get("/"):
        assert pool.connections_lent == 1
    assert pool.connections_lent == 0


@pytest.mark.parametrize(
    ("chooser", "status"), [(lambda request: abort(403), 403), (lambda request: get_conn(), 500)]
)
def test_a_chooser_that_fails_stops_only_what_borrows(make_app, dsn, chooser, status):
    app, _ = make_app(graph=chooser)
    app.add_url_rule("/about", "about", lambda: "")
    assert (visit(app, lambda: sell() or "").status_code, sold(dsn)) == (status, [])
    assert app.test_client().get("/about").status_code == 200


@pytest.mark.cypher
def test_graph_values_become_json_in_the_requests_graph(make_app, graph):
    app, _ = make_app(graph=lambda request: graph)
    query = "CREATE p = (a:film {title: 'é'})-[r:follows]->(:film) RETURN a, r, p"
    app.add_url_rule("/<graphid:id>", "echo", lambda id: jsonify(id.local_id))
    body = visit(app, lambda: {"it": get_conn().execute_query(query), "on": date(2020, 1, 1)}).json
    [[vertex, edge, path]] = body["it"]["records"]
    assert vertex == {"id": edge["start"], "label": "film", "properties": {"title": "é"}}
    assert (path["edges"], body["on"]) == ([edge], "Wed, 01 Jan 2020 00:00:00 GMT")
    get = app.test_client().get
    assert (get("/3.10").json, get("/99999.1").status_code) == (10, 404)


def test_mistakes_in_wiring_are_named(make_app, dsn):
    app, pool = make_app()
    with pytest.raises(RuntimeError, match="has its pool"):
        init_app(app, pool)
    with pytest.raises(TypeError, match="sync ConnectionPool"):
        init_app(Flask(__name__), AsyncConnectionPool(dsn))
    with pytest.raises(ValueError, match="seconds"):
        init_app(Flask(__name__), pool, deadline=0)
    with pytest.raises(psycopg.OperationalError, match="nowhere"):
        init_app(Flask(__name__), ConnectionPool(dsn, graph="nowhere"))
    with pytest.raises(RuntimeError, match=r"pool\.connection"):
        get_conn()


@pytest.mark.parametrize("fails", [False, True])
def test_a_session_in_a_stream_is_stored_whole_or_not_at_all(make_app, dsn, fails):
    def rows():
        session = session_on(get_conn())
        session.add(Seat(number=1))
        session.flush()
        yield "sold"
        if fails:
            raise KeyError

    app, _ = make_app()
    app.add_url_rule("/", view_func=lambda: rows())
    with suppress(KeyError), app.test_client().get("/") as answer:
        assert answer.text == "sold"
    assert sold(dsn) == ([] if fails else [1])


def test_a_chooser_sees_the_requests_g_under_a_nested_context(make_app):
    app, pool = make_app(settings=lambda request: g.get("settings"))

    def view():
        conn, g.settings = get_conn(), {"app.tenant": "north"}
        with app.app_context():
            return [value(conn, TENANT), pool.execute_query(TENANT).records[0][0]]

    assert visit(app, view).json == ["north", "north"]


def test_a_client_that_stops_reading_loses_its_connection(make_app):
    app, pool = make_app(deadline=0.5)
    query = "SELECT generate_series(1, 10000)::text"
    app.add_url_rule("/", view_func=lambda: (it for (it,) in get_conn().stream(query)))
    with app.test_client().get("/", buffered=False) as answer:
        assert pool.connections_lent == 1
        gives_up = time.monotonic() + 10
        while pool.connections_lent and time.monotonic() < gives_up:
            time.sleep(0.01)
        with pytest.raises(errors.ReleasedConnection):
            answer.get_data()


def test_a_choosers_own_queries_keep_to_the_requests_deadline(make_app):
    app, pool = make_app(
        deadline=0.3, settings=lambda request: pool.execute_query("SELECT pg_sleep(8)") and None
    )
    began = time.monotonic()
    assert visit(app, lambda: sell() or "").status_code == 504
    assert time.monotonic() - began < 6


def test_a_request_made_inside_another_starts_clean_and_commits_for_itself(make_app, dsn):
    app, pool = make_app(size=3, settings=lambda _: g.get("tenant") and {"app.tenant": g.tenant})

    def tenants():
        return [conn.execute_query(TENANT).scalar() or "" for conn in (get_conn(), pool)]

    @app.before_request
    def sign_in():
        get_conn().execute("SELECT 1")
        if "tenant" in request.args:
            g.tenant = request.args["tenant"]

    @app.get("/<int:number>")
    def inner(number):
        session_on(get_conn()).add(Seat(number=number))
        return tenants()

    def outer():
        sell(1)
        answers = [app.test_client().get(url, buffered=True) for url in ("/2?tenant=south", "/3")]
        return [
            *(answer.json for answer in answers),
            tenants(),
            g.tenant,
            may_have_committed(),
        ], 400

    seen = visit(app, outer, "/?tenant=north").json
    assert seen == [["south"] * 2, [""] * 2, ["north"] * 2, "north", True]
    assert sold(dsn) == [2, 3]


def test_a_request_that_a_view_dispatches_has_its_own_tenant_and_transaction(make_app, dsn):
    app, _ = make_app(settings=lambda request: {"app.tenant": request.args["t"]})

    @app.get("/inner")
    def inner():
        sell(2)
        return stream_with_context(value(get_conn(), TENANT) for _ in range(1))

    def view():
        sell(1)
        with app.app_context(), app.test_request_context("/inner?t=south") as context:
            answer = app.full_dispatch_request(*[context] * TAKES_CONTEXT)
        return f"{answer.data.decode()} {value(get_conn(), TENANT)}", 400

    assert (visit(app, view, "/?t=north").text, sold(dsn)) == ("south north", [2])
