import json
import os

from psycopg.conninfo import conninfo_to_dict

given = json.loads(os.environ["PROJECT"])
DSN = given["dsn"]
server = conninfo_to_dict(DSN)

DATABASES = {
    "default": {
        "ENGINE": "agensgraph_django",
        "NAME": server["dbname"],
        "USER": server["user"],
        "HOST": server["host"],
        "PORT": server["port"],
        **given["database"],
    }
}
GRAPH = DATABASES["default"]["OPTIONS"].get("graph")
DATABASES["replica"] = {
    **DATABASES["default"],
    "TEST": {"MIRROR": "default"},
    **given["settings"].get("REPLICA", {}),
}
INSTALLED_APPS = ["django.contrib.postgres", "django.contrib.staticfiles", "box"]
MIDDLEWARE = ["agensgraph_django.middleware.PoolMiddleware", "box.views.querying_middleware"]
ROOT_URLCONF = "box.views"
ALLOWED_HOSTS = ["*"]
SECRET_KEY = "for these tests only"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

globals().update(given["settings"])
