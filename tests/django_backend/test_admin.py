def test_the_admin_adds_and_lists_rows(project):
    contrib = ["admin", "auth", "contenttypes", "sessions", "messages"]
    project.settings = {
        "INSTALLED_APPS": [*(f"django.contrib.{name}" for name in contrib), "box"],
        "MIDDLEWARE": [
            "agensgraph_django.middleware.PoolMiddleware",
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
        ],
        "TEMPLATES": [
            {"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}
        ],
    }
    project.run_scenario()
