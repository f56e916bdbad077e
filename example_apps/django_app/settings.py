import os
import secrets

from psycopg.conninfo import conninfo_to_dict

from example_apps.cinema import GRAPH, STATIC

server = conninfo_to_dict(os.environ["AGENSGRAPH_DSN"])
DATABASES = {
    "default": {
        "ENGINE": "agensgraph_django",
        "NAME": server.pop("dbname", "postgres"),
        "USER": server.pop("user", ""),
        "PASSWORD": server.pop("password", ""),
        "HOST": server.pop("host", ""),
        "PORT": server.pop("port", ""),
        "OPTIONS": {"graph": GRAPH, "deadline": 10.0, "pool": {"max_size": 8}, **server},
    }
}
MIDDLEWARE = [
    "agensgraph_django.middleware.PoolMiddleware",
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "example_apps.django_app.tickets",
]
if GRAPH:  # Its migration needs AgensGraph.
    INSTALLED_APPS += ["example_apps.django_app.films"]

# The rest has nothing to do with the pool. Several workers need one key: set DJANGO_SECRET_KEY.
SECRET_KEY = os.environ.get("DJANGO_SECRET_KEY") or secrets.token_hex()
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "example_apps.django_app.urls"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
TIME_ZONE = "UTC"
STATIC_URL = "/static/"
STATICFILES_DIRS = [STATIC]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [STATIC],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]
