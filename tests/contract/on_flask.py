"""Flask. Its middleware is an `after_request` function, and its background a `call_on_close`."""

import flask

import agensgraph_flask
from tests.chaos.styles import finish

from .sites import UNSERIALISABLE, WsgiSite, sync_chunks, visit_of


class FlaskSite(WsgiSite):
    async def get_conn(self, request):
        return agensgraph_flask.get_conn()

    def set_rollback(self, request):
        agensgraph_flask.set_rollback()

    def set_deadline(self, request, seconds):
        agensgraph_flask.set_deadline(seconds)

    def make_app(self):
        app = flask.Flask(__name__)
        agensgraph_flask.init_app(app, self.pool, **self.wiring)
        app.add_url_rule("/", view_func=_route, methods=["POST"])
        if self.options.handles:
            app.register_error_handler(self.options.handles, _handler)
        if self.options.middleware:
            app.after_request(_middleware)
        return app


def _route():
    visit = visit_of(flask.request)
    status = finish(visit.perform("route"))
    if status is UNSERIALISABLE:
        return {"value": status}
    response = flask.Response(sync_chunks(visit) if "stream" in visit.steps else "", status)
    if "background" in visit.steps:
        response.call_on_close(lambda: finish(visit.perform("background")))
    return response


def _handler(error):
    return "", finish(visit_of(flask.request).perform("handler", error=error))


def _middleware(response):
    status = finish(visit_of(flask.request).perform("middleware", status=response.status_code))
    return flask.Response(status=status) if status else response
