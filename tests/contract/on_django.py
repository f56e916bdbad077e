"""Django under `ATOMIC_REQUESTS`. Its handler is a `process_exception`.

Its background is a receiver of `request_finished`. Each kind of pool is an alias.
"""

from contextlib import asynccontextmanager
from contextvars import ContextVar

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.signals import request_finished
from django.core.wsgi import get_wsgi_application
from django.db import connections, transaction
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

from tests.chaos.styles import finish

from .database import Handle, causes
from .sites import POOL_SIZE, UNSERIALISABLE, AsgiSite, Site, WsgiSite, sync_chunks, visit_of

_serving = ContextVar("visit", default=None)


def _configure(dsn):
    server = conninfo_to_dict(dsn)

    def alias(**pool):
        return {
            "ENGINE": "agensgraph_django",
            "NAME": server["dbname"],
            **{key.upper(): server[key] for key in ("user", "host", "port")},
            "OPTIONS": {"pool": {"min_size": 1, "max_size": POOL_SIZE, **pool}},
        }

    settings.configure(
        DATABASES={
            "default": alias() | {"ATOMIC_REQUESTS": True},
            "no_tenants": alias(),
            "lenient": alias(require_scope=False),
        },
        MIDDLEWARE=["agensgraph_django.middleware.PoolMiddleware", f"{__name__}.Middleware"],
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["127.0.0.1"],
        LOGGING_CONFIG=None,
    )
    request_finished.connect(_background)
    django.setup()


class DjangoHandle(Handle):
    def __init__(self, database, alias):
        self.database, self.alias = database, alias

    @property
    def target(self):
        return connections[self.alias]

    def transaction(self):
        return transaction.atomic(self.alias)


class DjangoSite(Site):
    def make_pool(self):
        if not settings.configured:
            _configure(self.database.dsn)
        self.alias = "default" if self.options.require_scope else "lenient"
        if not self.options.tenants:
            self.alias = "no_tenants"
        connections[self.alias].open_pool()
        return connections[self.alias].pool

    def close(self):
        self.loop.close()  # The pools are Django's, and serve the next site too.

    async def get_conn(self, request):
        return connections[self.alias]

    def handle(self, conn, way="conn"):
        if conn is not connections[self.alias]:
            return super().handle(conn, way)
        return DjangoHandle(self.database, self.alias)

    @asynccontextmanager
    async def borrow(self, way, **named):
        if way == "conn" and not named:
            yield DjangoHandle(self.database, self.alias)
        else:
            async with super().borrow(way, **named) as db:
                yield db

    def signed_in(self, tenant):
        if graph := self.database.graph(tenant):
            connections[self.alias].set_graph(graph)
        connections[self.alias].set_settings(self.database.settings(tenant))

    def set_rollback(self, request):
        transaction.set_rollback(True, self.alias)

    def set_deadline(self, request, seconds):
        connections[self.alias].set_deadline(seconds)


class DjangoWsgiSite(DjangoSite, WsgiSite):
    make_app = staticmethod(get_wsgi_application)
    chunks = staticmethod(sync_chunks)


class DjangoAsgiSite(DjangoSite, AsgiSite):
    make_app = staticmethod(get_asgi_application)

    async def call(self, visit):
        _serving.set(visit)
        await super().call(visit)

    async def chunks(self, visit):
        yield b"<"
        await sync_to_async(finish)(visit.perform("stream"))
        yield b">"


class Middleware:
    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        _serving.set(visit := visit_of(request))
        if visit.tenant and visit.site.options.tenants:
            visit.site.signed_in(visit.tenant)
        response = self.get_response(request)
        if not visit.site.options.middleware:
            return response
        status = finish(visit.perform("middleware", status=response.status_code))
        return HttpResponse(status=status) if status else response

    def process_exception(self, request, error):
        visit = visit_of(request)
        if any(isinstance(each, visit.site.options.handles or ()) for each in causes(error)):
            return HttpResponse(status=finish(visit.perform("handler", error=error)))
        return None


def _route(request):
    visit = visit_of(request)
    status = finish(visit.perform("route"))
    if status is UNSERIALISABLE:
        return JsonResponse({"value": status})
    if "stream" in visit.steps:
        return StreamingHttpResponse(visit.site.chunks(visit), status=status)
    return HttpResponse(status=status)


def _background(**_):
    if (visit := _serving.get()) and "background" in visit.steps:
        finish(visit.perform("background"))


urlpatterns = [path("", _route)]
