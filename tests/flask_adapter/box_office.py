"""An app for gunicorn, which uses its pool before the fork."""

import os
from contextvars import copy_context

from flask import Flask, abort, copy_current_request_context

from agensgraph_flask import get_conn, init_app
from agensgraph_pool import ConnectionPool
from agensgraph_pool.errors import TenantError

pool = ConnectionPool(os.environ["AGENSGRAPH_DSN"], min_size=1, max_size=2)
app = Flask(__name__)
init_app(app, pool, settings=lambda request: {"app.tenant": request.args["tenant"]})
[(masters_backend,)] = pool.execute_query("SELECT pg_backend_pid()").records


@app.post("/seats/<int:number>")
def sell(number):
    get_conn().execute("INSERT INTO seat VALUES (%s)", [number])
    if number % 2:
        abort(409)
    rows = get_conn().stream("SELECT current_setting('app.tenant'), pg_backend_pid()")
    return (f"{tenant} {backend != masters_backend}" for tenant, backend in rows)


@app.get("/greenlets")
def greenlets():
    """Under gevent's worker."""
    import gevent

    def tenant():
        try:
            return pool.execute_query("SELECT current_setting('app.tenant', true)").scalar()
        except TenantError:
            return "refused"

    spawned = [
        gevent.spawn(tenant),
        gevent.spawn(copy_current_request_context(tenant)),
        gevent.spawn(copy_context().run, tenant),
    ]
    return [each.get() for each in spawned]
