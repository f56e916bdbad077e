"""Starts a test runner while both aliases' pools are open on the real database, and in use."""

import sys

import django
import pytest
from django.apps import apps
from django.core.management import call_command
from django.db import connections

if __name__ == "__main__":
    django.setup()
    tickets = apps.get_model("box", "Ticket").objects
    tickets.create(seat=99)
    tickets.using("replica").get()
    for connection in connections.all():
        connection.execute_query("SET app.held = 'yes'")
    runner, *options = sys.argv[1:]
    if runner == "pytest":
        sys.exit(pytest.main(["-p", "no:cacheprovider", "cases/isolation_cases.py", *options]))
    for _ in range(2 if "--keepdb" in options else 1):
        call_command("test", "cases.isolation_cases", *options)
