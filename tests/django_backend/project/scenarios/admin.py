"""What `../../test_admin.py` runs inside the project."""

from box.views import path, urlpatterns
from django.contrib import admin
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client


def test_the_admin_adds_and_lists_rows():
    urlpatterns.append(path("admin/", admin.site.urls))
    call_command("migrate", verbosity=0)
    client = Client()
    client.force_login(User.objects.create_superuser("root"))
    assert client.post("/admin/auth/group/add/", {"name": "ushers"}).status_code == 302
    assert b"ushers" in client.get("/admin/auth/group/?q=ush").content
