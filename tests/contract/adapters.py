"""The adapters, and every way in which one of them may differ from the rest."""

import os

import pytest

DJANGO = ("django-wsgi", "django-asgi")
OTHERS = ("fastapi", "fastapi-def", "starlette", "litestar", "flask")
ADAPTERS = DJANGO if os.environ.get("CONTRACT_DJANGO") else OTHERS
"""Django's settings are global, so `test_django.py` runs its share in another process."""

DIFFERENCES = {
    "the pool is async, so no other thread can use it": ("fastapi", "starlette", "litestar"),
    "a middleware runs before the commit": ("litestar",),
    "a middleware runs inside the borrow": DJANGO,
    "a handler for Exception runs outside the request": ("starlette",),
    "no handler is asked about a failed commit": ("litestar",),
    "the transaction is Django's": DJANGO,
    "the connection is no handle": DJANGO,
    "a request chooses its tenant by a call": DJANGO,
    "no dependencies": ("starlette", "flask", *DJANGO),
    "a dependency cannot hold a scope": ("fastapi-def",),
    "a dependency's scope looks like the route's own": ("litestar",),
    "dependencies exit before the response": ("litestar",),
    "no lifespan": ("flask", *DJANGO),
    "handlers cannot await": ("litestar",),
}


def differs(adapter, *differences):
    return any(adapter in DIFFERENCES[each] for each in differences)


def every_adapter(*unless):
    """Run a scenario on each adapter that has none of these differences."""
    chosen = [each for each in ADAPTERS if not differs(each, *unless)]
    return pytest.mark.parametrize("adapter", chosen)


def every_way(*unless, ways=("conn", "engine", "session_on")):
    """The same, through the plain connection, an engine's session and `session_on`."""
    chosen = [(each, way) for each in ADAPTERS if not differs(each, *unless) for way in ways]
    return pytest.mark.parametrize(("adapter", "way"), chosen)


def the_requests_own(*unless):
    """The same, through the ways that are in the request's transaction."""
    chosen = [
        (each, way)
        for each in ADAPTERS
        for way in ("conn", "session_on")
        if not differs(each, *unless)
        if way == "conn" or not differs(each, "the connection is no handle")
    ]
    return pytest.mark.parametrize(("adapter", "way"), chosen)
