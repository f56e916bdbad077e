"""A project with no models and no middleware loads its backend in its first view."""

import sys

import django
from cases.helpers import fetch

if __name__ == "__main__":
    django.setup()
    assert "agensgraph_django.base" not in sys.modules
    [[limit]] = fetch("/run", q="SHOW statement_timeout").json()
    assert 20_000 < int(limit.removesuffix("ms")) < 30_000, limit
