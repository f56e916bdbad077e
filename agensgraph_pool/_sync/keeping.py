# Generated from _async/keeping.py by `make sync`. Edit that file, not this one.
"""The supply of a pool that keeps its connections."""

import logging
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

import psycopg
import psycopg_pool

from .._runtime import blocking as runtime
from ..errors import PoolClosed, PoolTimeout
from .lender import Lender
from .link import Link, Slot

if TYPE_CHECKING:
    from .pool import ConnectionPool

_REST_AFTER = 0.25
_FETCH_TIMEOUT = 0.25


class _Unwanted(psycopg.OperationalError):
    """The pool closed while psycopg-pool was waiting for a connection."""


def _is_news(record: logging.LogRecord) -> bool:
    """psycopg-pool would log again, without the reason, each discard that we have logged."""
    args = record.args if isinstance(record.args, tuple) else ()
    return not any(isinstance(arg, Slot | _Unwanted) for arg in args)


logging.getLogger("psycopg.pool").addFilter(_is_news)


class KeepingLender(Lender):
    """psycopg-pool opens, grows, shrinks and expires the connections.

    Only workers call it: it serves first-in-first-out, which wastes a hot connection, and a
    KeyboardInterrupt inside it would lose a slot.
    """

    def __init__(self, pool: "ConnectionPool") -> None:
        super().__init__(pool)
        self._first: list[Link] = []
        self._resting: set[Slot] = set()
        self._fetching = False
        self._calls = runtime.Inbox[bool]()
        self._store = psycopg_pool.ConnectionPool(
            connection_class=Slot,
            kwargs={"supply": self._supply},
            open=False,
            name=pool.name,
            min_size=pool.min_size,
            max_size=pool.max_size,
            max_lifetime=pool.max_lifetime,
            max_idle=pool.max_idle,
            num_workers=pool.num_workers,
        )

    def start(self, first: Link | None) -> None:
        if first and self.pool.min_size:
            self._first.append(first)
            self.dialer.count(first)
        elif first:
            first.slot.shut()
        self._store.open()
        runtime.spawn(self._fetch, f"{self.name}-fetcher")
        super().start(None)

    def _supply(self) -> Slot:
        try:
            link: Link | None = self._first.pop()
        except IndexError:
            link = self.dialer.keep_trying(lambda: not self.closed, self.is_urgent)
        if link is None:
            raise _Unwanted
        self.adopt(link)
        return self._put_to_rest(link)

    def _put_to_rest(self, link: Link) -> Slot:
        slot = link.slot
        link.watcher.unwatch()
        slot.resting, slot.on_dropped = link, None
        self._resting.add(slot)
        return slot

    def _wake(self, slot: Slot) -> Link:
        link, slot.resting = slot.resting, None
        assert link
        self._resting.discard(slot)
        self.adopt(link)
        return link

    def forget(self, slot: Slot) -> None:
        super().forget(slot)
        self._resting.discard(slot)

    def on_the_way(self) -> int:
        return len(self._resting)

    @property
    def least(self) -> int:
        return self._store.min_size

    @property
    def size(self) -> int:
        return self._store.get_stats()["pool_size"]

    @property
    def available(self) -> int:
        return len(self.hot) + len(self._resting)

    def summon(self) -> None:
        if not self._fetching:
            self._calls.put(True)

    def _fetch(self) -> None:
        """Stand in psycopg-pool's queue for all our waiters, which also makes it grow."""
        while self._calls.get():
            while self.waiters:
                self._fetching = True
                try:
                    self.offer(self._wake(self._store.getconn(_FETCH_TIMEOUT)))
                except PoolTimeout:
                    pass
                except PoolClosed:
                    return
                finally:
                    self._fetching = False

    def offer(self, link: Link, held_for: float | None = None) -> None:
        if held_for is not None and len(self.slots) > self.pool.max_size:
            self.slots.discard(link.slot)  # psycopg-pool closes what a resize() left over.
            self._rest_soon(link)
        else:
            Lender.offer(self, link, held_for)  # super() is slow before Python 3.12.

    def on_rest(self) -> None:
        if not self._ticking:
            self._ticking = True
            self._chores.put(None)

    def _tick(self) -> None:
        rested_since = monotonic() - _REST_AFTER
        for link in self.take_idle(rested_since):
            self._rest_soon(link)
        if self._served_at < rested_since:
            self._ticking = False  # An idle pool sleeps, and the next return wakes it.
            if self.hot:
                self._ticking = True

    def _rest_soon(self, link: Link) -> None:
        runtime.spawn(partial(self._rest, link), f"{self.name}-rest")

    def _rest(self, link: Link) -> None:
        if not link.wire.unread or self.ping(link):
            self._store.putconn(self._put_to_rest(link))

    def _free(self, slot: Slot) -> None:
        self._store.putconn(slot)

    def check(self) -> None:
        links = self.take_idle()
        for _ in range(len(self._resting)):
            try:
                links.append(self._wake(self._store.getconn(0.01)))
            except PoolTimeout:
                break
        while links:
            link = links.pop()
            if reason := self._unfit(link, monotonic()):
                self.discard(link, reason)
            elif self.ping(link):
                self.offer(link)

    def drain(self) -> None:
        super().drain()
        self._store.drain()

    def resize(self) -> None:
        self._store.resize(self.pool.min_size, self.pool.max_size)
        for _ in range(min(len(self._resting), len(self.slots) - self.pool.max_size)):
            try:
                self._store.putconn(self._store.getconn(0.01))
            except PoolTimeout:
                break

    def close(self, timeout: float) -> None:
        super().close(timeout)
        self._calls.put(False)
        self._store.close(timeout)
        while self._first:
            self._first.pop().slot.shut()
