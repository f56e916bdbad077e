"""The async pools wait on asyncio's loop, and work in tasks."""

import asyncio
from asyncio import Future, sleep
from asyncio import get_running_loop as current_loop
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context, ContextVar
from inspect import isawaitable, iscoroutinefunction
from math import inf
from select import POLLERR, POLLHUP
from time import monotonic
from typing import Any, Generic, TypeAlias, TypeVar
from weakref import ref

import psycopg
from psycopg.abc import PQGen, PQGenConn
from psycopg.pq.abc import PGconn
from psycopg.waiting import Ready, Wait, wait_conn_async

from . import LONGEST_POLL, BaseWatcher, Expired
from .asyncio_internals import awaits

__all__ = ["current_loop", "sleep"]

A = TypeVar("A")
T = TypeVar("T")
Outcome: TypeAlias = Awaitable[T]

IS_ASYNC = True
_READ, _READY_TO_READ = Wait.R, Ready.R
_ALARM_STEP = 0.005
_tasks: set[asyncio.Task[object]] = set()
_blocks: ContextVar[tuple["Block", ...]] = ContextVar("agensgraph_pool_blocks", default=())


def spawn(work: Callable[[], Coroutine[Any, Any, object]], name: str) -> None:
    task = asyncio.create_task(work(), name=name, context=Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)


def forbids_workers() -> bool:
    """Tasks can do no harm at a fork, where threads can."""
    return False


async def join_workers(pool_name: str, timeout: float) -> None:
    pass


def is_running(loop: asyncio.AbstractEventLoop) -> bool:
    return loop.is_running()


def current_worker() -> object:
    """The task, held weakly: a finished one's traceback could keep a dropped handle alive."""
    task = asyncio.current_task()
    return task and ref(task)


def waits_for(worker: Any, other: Any, holds_for_scope: bool) -> bool:
    """Whether one worker of a scope surely cannot go on before another has."""
    return bool(worker and other and awaits(worker(), other()))


async def without_context(work: Callable[[], Coroutine[Any, Any, object]]) -> None:
    await asyncio.create_task(work(), context=Context())


async def let_others_run() -> None:
    await sleep(0)


async def resolve(function: Callable[[], Any]) -> Any:
    """A plain function runs in a thread, since one that fetches a secret would stall the loop."""
    value = function() if iscoroutinefunction(function) else await asyncio.to_thread(function)
    return await value if isawaitable(value) else value


async def within(expires_at: float, work: Callable[[A], Awaitable[T]], argument: A) -> T:
    timeout = asyncio.timeout(None if expires_at == inf else expires_at - monotonic())
    try:
        async with timeout:
            return await work(argument)
    except TimeoutError:
        if timeout.expired():
            raise Expired from None
        raise


def flush_soon(pgconn: PGconn) -> None:
    """Flush after the tasks just woken have run: one may send it along with its statement."""
    current_loop().call_soon(_flush, pgconn)


def _flush(pgconn: PGconn) -> None:
    with suppress(psycopg.OperationalError):  # The next borrower finds out.
        pgconn.flush()


def _wake(future: Future[int], ready: int) -> None:
    if not future.done():
        future.set_result(ready)


async def handshake(steps: PQGenConn[T], expires_at: float) -> T:
    return await within(expires_at, lambda it: wait_conn_async(it, LONGEST_POLL), steps)


class Watcher(BaseWatcher):
    """Keeps its reader and timer between statements: setting them up costs as much as a query."""

    def __init__(self, pgconn: PGconn) -> None:
        super().__init__(pgconn)
        self._loop = current_loop()
        self._future: Future[int] | None = None
        # On a connection reset uvloop calls a reader once more, and then drops it without a word.
        self._drops_readers = not isinstance(self._loop, asyncio.BaseEventLoop)
        self._reading = False
        self._sends = 0
        self._timer: asyncio.TimerHandle | None = None
        self._expires_at = self._timer_at = inf

    async def drive(self, steps: PQGen[T], expires_at: float) -> T:
        try:
            wanted = next(steps)
            while True:
                self._expires_at = expires_at
                if expires_at < self._timer_at:
                    self._arm()
                if not self._reading:
                    self._loop.add_reader(self.socket.fileno(), self._on_readable)
                    self._reading = True
                self._future = future = self._loop.create_future()
                if not (ready := await (future if wanted == _READ else self._await_room(future))):
                    raise Expired
                wanted = steps.send(ready)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]

    async def _await_room(self, future: Future[int]) -> int:
        # A socket nearly always has room, but a long upload must still let other tasks run.
        self._sends += 1
        if self._sends % 64 and (ready := self._poll_for(Wait.RW, 0)):
            future.cancel()
            return ready if monotonic() < self._expires_at else 0
        descriptor = self.socket.fileno()
        self._loop.add_writer(descriptor, _wake, future, Ready.W)
        try:
            return await future
        finally:
            self._loop.remove_writer(descriptor)

    def _on_readable(self) -> None:
        future = self._future
        if future is None or future.done():
            # Nobody is waiting: leave the bytes where the next liveness poll will see them.
            self._stop_reading()
            return
        if not self.receive() or (self._drops_readers and self._is_reset()):
            self._stop_reading()
        future.set_result(_READY_TO_READ)

    def _is_reset(self) -> bool:
        events = self._poller.poll(0)
        return bool(events and events[0][1] & (POLLERR | POLLHUP))

    def _arm(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = self._expires_at
        self._timer = self._loop.call_later(self._timer_at - monotonic(), self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        if self._future is None or self._future.done():
            return
        if monotonic() < self._expires_at:
            if self._expires_at < inf:
                self._arm()
        else:
            self._future.set_result(0)

    def _stop_reading(self) -> None:
        if self._reading and not self._loop.is_closed():
            self._loop.remove_reader(self.socket.fileno())
        self._reading = False

    def unwatch(self) -> None:
        self._stop_reading()
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_at = None, inf
        if self._future is not None and not self._future.done():
            self._future.set_exception(psycopg.OperationalError("the connection was closed"))


class Signal:
    """Set once, awaited once."""

    __slots__ = ("_future",)

    def __init__(self) -> None:
        self._future: Future[None] = current_loop().create_future()

    def set(self) -> None:
        if not self._future.done():
            self._future.set_result(None)

    async def wait(self, expires_at: float) -> None:
        if expires_at == inf:
            return await self._future
        key = (self._future.get_loop(), int(expires_at / _ALARM_STEP) + 1)
        signals, timer = _alarms.get(key) or _set_alarm(*key)
        signals.add(self)
        try:
            return await self._future
        finally:
            signals.discard(self)
            if not signals:
                timer.cancel()
                _alarms.pop(key, None)


# Waits that end within one step share a timer, which costs as much as a tenth of a borrow.
_Alarm = tuple[set[Signal], asyncio.TimerHandle]
_alarms: dict[tuple[asyncio.AbstractEventLoop, int], _Alarm] = {}


def _set_alarm(loop: asyncio.AbstractEventLoop, step: int) -> _Alarm:
    def ring() -> None:
        if (early := step * _ALARM_STEP - monotonic()) > 0:
            loop.call_later(early, ring)  # uvloop rounds to the millisecond.
            return
        _alarms.pop((loop, step), None)
        for signal in signals:
            signal.set()

    signals: set[Signal] = set()
    alarm = _alarms[loop, step] = signals, loop.call_later(step * _ALARM_STEP - monotonic(), ring)
    return alarm


class Mutex:
    """Unlike asyncio.Lock, it can be taken without a coroutine when it is free."""

    __slots__ = ("_held", "_waiters")

    def __init__(self) -> None:
        self._held = False
        self._waiters: deque[Signal] | None = None

    def locked(self) -> bool:
        return self._held

    def held_by_caller(self) -> bool:
        return False  # No interrupt can part a task from a lock that it has just taken.

    def try_acquire(self) -> bool:
        if self._held:
            return False
        self._held = True
        return True

    async def acquire(self, expires_at: float) -> None:
        if self.try_acquire():
            return
        if self._waiters is None:
            self._waiters = deque()
        self._waiters.append(signal := Signal())
        try:
            await signal.wait(expires_at)
        except BaseException:
            if not self._leave_queue(signal):
                self.release()
            raise
        if self._leave_queue(signal):
            raise Expired

    def _leave_queue(self, signal: Signal) -> bool:
        if self._waiters and signal in self._waiters:
            self._waiters.remove(signal)
            return True
        return False

    def release(self) -> None:
        if self._waiters:
            self._waiters.popleft().set()
        else:
            self._held = False


class Inbox(Generic[T]):
    """A queue that can be fed from any thread, and from a finalizer."""

    def __init__(self) -> None:
        self._loop = current_loop()
        self._queue: asyncio.Queue[T] = asyncio.Queue()

    def put(self, item: T) -> None:
        with suppress(RuntimeError):  # The loop has closed, and its pool with it.
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)

    async def get(self, timeout: float | None = None) -> T | None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                return await self._queue.get()
        return None


class Block:
    """A transaction block belongs to the task that entered it, and to the tasks that one starts.

    Others wait for its end, or its rollback would take their statements with it.
    """

    def __init__(self) -> None:
        self._owner = asyncio.current_task()
        self._closed = asyncio.Event()
        _blocks.set((*(block for block in _blocks.get() if not block.is_closed), self))

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def excludes_caller(self) -> bool:
        # A fixture may enter a block in one task and leave it in another.
        return self not in _blocks.get() and not (self._owner is None or self._owner.done())

    async def wait_for_end(self, expires_at: float) -> None:
        await within(expires_at, asyncio.Event.wait, self._closed)

    def close(self) -> None:
        self._closed.set()
