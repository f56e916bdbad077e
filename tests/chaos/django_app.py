"""A Django project: requests under WSGI and ASGI, and tasks outside any request.

Importing this configures Django. `DjangoEntrance` then points the settings at each trial's server.
"""

import asyncio
import logging
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from copy import copy

import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import got_request_exception
from django.db import close_old_connections, connection, connections, models, transaction
from django.dispatch import receiver
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

from agensgraph_pool import Deadline

from .jobs import ChangedMind, Entrance, job
from .load import WORKERS
from .styles import finish
from .tenants import WITNESSED
from .web import JOB, WebJob

settings.configure(
    DATABASES={"default": {"ENGINE": "agensgraph_django"}},
    MIDDLEWARE=["agensgraph_django.middleware.PoolMiddleware"],
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["127.0.0.1"],
)
django.setup()
logging.getLogger("django.request").disabled = True  # It takes each 503 for an error.
# Django 5.2 leaves a task behind when a request is cancelled, and asyncio reports its end.
logging.getLogger("asyncio").addFilter(lambda log: "listen_for_disconnect" not in log.getMessage())


class Note(models.Model):
    k = models.IntegerField(primary_key=True)
    tenant = models.IntegerField()

    class Meta:
        app_label, db_table = "chaos", '"public"."note"'


aclose_old_connections = sync_to_async(close_old_connections)


def query(*args):
    """`connection` is looked up at each call, since it depends on the thread."""
    return connection.execute_query(*args)


def aquery(*args):
    return connection.aexecute_query(*args)


class DjangoJob(WebJob):
    """Methods named `async_...` are async views, and those named `consume_...` are no requests."""

    async def perform(self):
        if self.method.__name__.startswith("consume_"):
            self.deadline = Deadline(None)
            return await asyncio.create_task(self.method(self))
        self.is_asgi = self.is_async_view or self.random.random() < 0.4
        self.path = f"/{'async' if self.is_async_view else 'sync'}{self.path}"
        if self.is_asgi:
            return await self.call_asgi(self.entrance.asgi)
        # A server's threads serve one request after another, in a context that stays.
        served = self.entrance.threads.submit(self.call_wsgi, self.entrance.wsgi)
        return await asyncio.wrap_future(served)

    @property
    def is_async_view(self):
        return self.method.__name__.startswith("async_")

    def enter(self):
        connection.set_deadline(self.budget)
        if self.graph:
            connection.set_graph(self.graph)
        if self.settings:
            connection.set_settings(self.settings)

    async def aenter(self):
        if self.graph:
            await connection.aset_graph(self.graph)
        await connection.aset_settings(self.settings)

    async def _write_atomically(self, keys):
        with transaction.atomic():
            await self.write(query, keys)
            Note.objects.create(k=keys[2], tenant=self.tenant.number)

    def _stream(self):
        # Django reads a body of the other style whole, and warns.
        run = self.renewing(aquery if self.is_asgi else query)
        steps = (lambda: self.look(run), lambda: self.write_alone(run))
        return StreamingHttpResponse(self.chunks(*steps, is_async=self.is_asgi))

    @job(3)
    async def write_atomically(self):
        await self.look(query)
        await self._write_atomically(self.in_transaction(3))

    @job(2)
    async def write_in_autocommit(self):
        await self.look_and_write_alone(query)
        with self.writing() as [key]:
            Note.objects.create(k=key, tenant=self.tenant.number)

    @job(2)
    async def roll_back_and_go_on(self):
        with suppress(ChangedMind), self.writing(2, WITNESSED, commits=False) as keys:
            with transaction.atomic():
                await self.write(query, keys)
                raise ChangedMind
        await self.look_and_write_alone(query)

    @job(1.5)
    async def use_the_pool(self):
        await self.look_and_write_alone(connection.pool.execute_query)

    @job(1.5, method="GET")
    async def stream_a_response(self):
        return self._stream()

    @job(1.5, signs_in=True)
    async def sign_in_and_stream(self):
        await self.sign_in(query, may_be_local=False)  # There is no transaction to be local to.
        return self._stream()

    @job(2)
    async def async_work_in_tasks(self):
        await self.look(aquery)
        await asyncio.create_task(self.write_alone(aquery))
        await asyncio.to_thread(lambda: finish(self.look_and_write_alone(query)))

    @job(3)
    async def consume_side_by_side(self):
        """Two tenants' consumers, which share one thread and its connection."""
        other = copy(self)
        other.method, other.tenant = DjangoJob.consume_messages, self.neighbour
        other.graph, other.settings = self.neighbour.graph, self.neighbour.settings
        beside = asyncio.create_task(other.run())
        try:
            await self.consume_messages()
        finally:
            await beside

    async def consume_messages(self):
        """It chooses once. Channels closes old connections before it hands over each message."""
        await aclose_old_connections()
        await self.aenter()
        await aclose_old_connections()
        await self.look_and_write_alone(aquery)
        await aclose_old_connections()
        with self.writing(3, WITNESSED) as keys:
            await sync_to_async(lambda: finish(self._write_atomically(keys)))()


def _job_of(request):
    return (getattr(request, "scope", None) or request.environ)[JOB]


def sync_view(request, name):
    job = _job_of(request)
    job.enter()
    return finish(job.method(job)) or HttpResponse()


async def async_view(request, name):
    job = _job_of(request)
    await connection.aset_deadline(job.budget)
    await job.aenter()
    return await job.method(job) or HttpResponse()


urlpatterns = [path("sync/<name>", sync_view), path("async/<name>", async_view)]


@receiver(got_request_exception)
def _note_error(request, **_):
    _job_of(request).view_error = sys.exception()


class DjangoEntrance(Entrance):
    def __init__(self, dsn, options):
        given = conninfo_to_dict(dsn)
        database = {key.upper(): given.pop(key, "") for key in ("host", "port", "user", "password")}
        database["NAME"] = given.pop("dbname")
        connections.settings["default"].update(database, OPTIONS=given | {"pool": options})
        super().__init__("Django", connection.pool, DjangoJob)
        self.is_async = True
        self.wsgi, self.asgi = WSGIHandler(), ASGIHandler()
        self.threads = ThreadPoolExecutor(WORKERS)

    @asynccontextmanager
    async def serving(self):
        try:
            with self.threads:
                yield
        finally:
            self.pool.close()

    async def rest(self):
        await aclose_old_connections()  # The consumers' thread keeps its connection.
