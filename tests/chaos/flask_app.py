"""A Flask application, and the requests that it gets."""

import inspect

import flask

from agensgraph_flask import get_conn, init_app, set_deadline

from .jobs import ChangedMind, Entrance
from .styles import finish
from .web import JOB, ConnViews


class FlaskJob(ConnViews):
    async def perform(self):
        return self.call_wsgi(self.entrance.app)

    def stream(self, chunks):
        keeps_context = self.random.random() < 0.5
        return flask.Response(flask.stream_with_context(chunks) if keeps_context else chunks)

    def redirect(self):
        flask.abort(flask.redirect("/", 303))


def _view(name):
    job = flask.request.environ[JOB]
    set_deadline(job.budget)
    needs_conn = "conn" in inspect.signature(job.method).parameters
    return finish(job.method(job, get_conn() if needs_conn else flask.request)) or ""


def _audit(error):
    finish(flask.request.environ[JOB].look_and_write_alone(get_conn().execute_query))
    return "", 303


def _note_error(app, exception):
    flask.request.environ[JOB].view_error = exception


class FlaskEntrance(Entrance):
    def __init__(self, pool):
        super().__init__("Flask", pool, FlaskJob)
        self.app = app = flask.Flask(__name__)
        init_app(
            app,
            pool,
            graph=lambda request: request.environ[JOB].graph,
            settings=lambda request: request.environ[JOB].settings,
        )
        app.add_url_rule("/<name>", view_func=_view, methods=["GET", "POST"])
        app.register_error_handler(ChangedMind, _audit)
        flask.got_request_exception.connect(_note_error, app)
