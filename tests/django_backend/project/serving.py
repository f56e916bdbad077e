from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.db import connection


def wsgi():
    application = get_wsgi_application()
    connection.execute_query("SELECT 1")  # A borrow that the workers inherit.
    return application


def asgi():
    return get_asgi_application()
