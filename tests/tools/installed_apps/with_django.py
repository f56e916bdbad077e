from bare import DSN, GRAPH, QUERY
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.db import connection
from django.http import JsonResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

params = conninfo_to_dict(DSN)
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1"],
    DEBUG=True,
    ROOT_URLCONF=__name__,
    SECRET_KEY="for this test only",
    MIDDLEWARE=["agensgraph_django.middleware.PoolMiddleware"],
    DATABASES={
        "default": {
            "ENGINE": "agensgraph_django",
            "NAME": params["dbname"],
            "USER": params["user"],
            "HOST": params["host"],
            "PORT": params["port"],
            "OPTIONS": {"graph": GRAPH} if GRAPH else {},
        }
    },
)


def index(request):
    with connection.cursor() as cursor:
        cursor.execute(QUERY)
        return JsonResponse(cursor.fetchone(), safe=False)


urlpatterns = [path("", index)]
app = get_asgi_application()
