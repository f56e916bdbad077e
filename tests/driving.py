"""Lets one blocking test drive all four pools: the awaiting ones run on a loop in a thread."""

import asyncio
import inspect
import threading
import time
from pathlib import Path
from types import AsyncGeneratorType

import psycopg

import agensgraph_pool

KEEPING = ["ConnectionPool", "AsyncConnectionPool"]
ALL = [*KEEPING, "NullConnectionPool", "AsyncNullConnectionPool"]
PROGRAMS = Path(__file__).parent / "deployments" / "programs"
HOOKS = ("configure", "setup", "reset", "check")


def eventually(condition, seconds=10):
    give_up_at = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < give_up_at, "the condition never held"
        time.sleep(0.01)
    return outcome


def ask(dsn, query, params=None):
    """One value, from a connection of its own."""
    with psycopg.connect(dsn, autocommit=True) as conn:
        cursor = conn.execute(query, params)
        return cursor.fetchone()[0] if cursor.description else None


def value(conn, query, params=None):
    return conn.execute(query, params).fetchone()[0]


def backends(dsn, condition="true"):
    return ask(
        dsn,
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() "
        f"AND backend_type = 'client backend' AND pid <> pg_backend_pid() AND {condition}",
    )


class Blocking:
    """An object of the awaiting API, with the blocking API."""

    def __init__(self, target, loop):
        vars(self).update(target=target, loop=loop)

    def _call(self, function, *args, **kwargs):
        async def call():
            result = function(*map(self._inward, args), **kwargs)
            return await result if inspect.isawaitable(result) else result

        return self._outward(asyncio.run_coroutine_threadsafe(call(), self.loop).result())

    def _inward(self, argument):
        return argument.target if isinstance(argument, Blocking) else argument

    def _outward(self, result):
        awaits = hasattr(result, "__aenter__") or isinstance(result, AsyncGeneratorType)
        awaits &= not hasattr(result, "__enter__")  # A scope is entered in the test's own context.
        return Blocking(result, self.loop) if awaits else result

    def __getattr__(self, name):
        found = getattr(self.target, name)
        if inspect.ismethod(found):
            return lambda *args, **kwargs: self._call(found, *args, **kwargs)
        return found

    def __setattr__(self, name, new):
        setattr(self.target, name, new)

    def __enter__(self):
        return self._call(self.target.__aenter__)

    def __exit__(self, *error):
        return self._call(self.target.__aexit__, *error)

    def __iter__(self):
        rows = aiter(self.target)
        while (row := self._call(anext, rows, None)) is not None:
            yield row

    def run_transaction(self, work, **options):
        return self._call(self.target.run_transaction, awaiting(work, self.loop), **options)


def awaiting(function, loop):
    async def hook(conn):
        return await asyncio.to_thread(function, Blocking(conn, loop))

    return hook


class Pools:
    """Makes pools of one class, and closes them."""

    def __init__(self, class_name):
        self.pool_class = getattr(agensgraph_pool, class_name)
        self.keeps = "Null" not in class_name
        self.made = []
        self.loop = None
        if class_name.startswith("Async"):
            self.loop = asyncio.new_event_loop()
            self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
            self.thread.start()

    def make(self, conninfo, autocommit=None, **options):
        if autocommit is not None:
            options["kwargs"] = {"autocommit": autocommit}
        if self.loop:
            options |= {k: awaiting(options[k], self.loop) for k in HOOKS if k in options}
        pool = self.pool_class(conninfo, **options)
        self.made.append(Blocking(pool, self.loop) if self.loop else pool)
        return self.made[-1]

    def open(self, conninfo, size=1, **options):
        pool = self.make(conninfo, **{"min_size": size, "max_size": size} | options)
        pool.open(wait=True)
        return pool

    def close(self):
        for pool in self.made:
            pool.close(0.5)
        if self.loop:
            asyncio.run_coroutine_threadsafe(_end_tasks(), self.loop).result()
            self.loop.call_soon_threadsafe(self.loop.stop)
            self.thread.join()
            self.loop.close()


async def _end_tasks():
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
