import os
import threading

from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection


def wsgi():
    application = get_wsgi_application()
    connection.ensure_connection()  # A borrow that the workers inherit.
    if not connection.connection.shares_server:
        connection.execute_query("SET app.preloaded = 'yes'")
    os.environ["THREADS_AT_LOAD"] = str(threading.active_count())
    return application


def asgi():
    return get_asgi_application()
