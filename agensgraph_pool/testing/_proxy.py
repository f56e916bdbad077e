"""A TCP proxy that makes the network slow, silent or broken."""

import asyncio
import os
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ._process import HOST

_T = TypeVar("_T")
# When each piece of data is due at the other end. Empty data is the end of the stream.
_InFlight = asyncio.Queue[tuple[float, bytes]]


@dataclass(eq=False)
class _Link:
    """One client's connection."""

    awaits_reply: bool = False
    loses_reply: bool = False

    def note_request(self) -> None:
        self.awaits_reply = True


class Proxy:
    """Forwards `proxy.dsn` to `dsn` from a thread of its own, from its creation until `close()`.

    `delay` is the seconds that data takes each way. `connections` counts those accepted, and
    `round_trips` the times that a client's data was followed by the server's. All can be set.
    """

    host = HOST

    def __init__(self, dsn: str, delay: float = 0.0) -> None:
        self.delay = delay
        self.connections = 0
        self.round_trips = 0
        self._target = _address(dsn)
        self._links: dict[_Link, asyncio.Task[None]] = {}
        self._requests_flow = asyncio.Event()
        self._replies_flow = asyncio.Event()
        self._pid = os.getpid()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.resume()
        self._listener = self._run(asyncio.start_server(self._accept, HOST, 0, backlog=1024))
        self.port: int = self._listener.sockets[0].getsockname()[1]
        self.dsn = make_conninfo(dsn, host=self.host, port=self.port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def cut(self, *, replies_only: bool = False) -> None:
        """End the open connections; new ones work.

        With `replies_only`, each still delivers requests, and ends in place of its next reply.
        """
        if replies_only:
            self._call(self._doom_replies)
        else:
            self._run(self._cut_all())

    def silence(self, *, replies_only: bool = False) -> None:
        """Hold all data until `resume()`, on new connections too, and close nothing."""
        self._call(self._replies_flow.clear)
        self._call(self._requests_flow.set if replies_only else self._requests_flow.clear)

    def resume(self) -> None:
        """Deliver what was held, and go on forwarding."""
        self._call(self._replies_flow.set)
        self._call(self._requests_flow.set)

    def close(self) -> None:
        # A forked child has no copy of the thread.
        if self._loop.is_closed() or os.getpid() != self._pid:
            return
        self._run(self._stop_serving())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self, coroutine: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _call(self, function: Callable[[], object]) -> None:
        async def call() -> None:
            function()

        self._run(call())

    def _doom_replies(self) -> None:
        for link in self._links:
            link.loses_reply = True

    async def _cut_all(self) -> None:
        tasks = list(self._links.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _stop_serving(self) -> None:
        """asyncio leaks a connection that it is still accepting when its listener closes."""
        self._loop.remove_reader(self._listener.sockets[0])
        while len(asyncio.all_tasks()) > 1:
            await self._cut_all()
            await asyncio.sleep(0)
        self._listener.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        link = _Link()
        task = self._links[link] = asyncio.create_task(self._forward(link, reader, writer))
        task.add_done_callback(lambda _: self._links.pop(link))
        task.add_done_callback(lambda _: _hang_up(writer))

    async def _forward(
        self, link: _Link, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
    ) -> None:
        await self._requests_flow.wait()
        try:
            from_server, to_server = await asyncio.open_connection(*self._target)
        except OSError:
            await self._replies_flow.wait()
            return
        requests, replies = _InFlight(1024), _InFlight(1024)
        helpers = [
            asyncio.create_task(self._receive(from_client, requests, link.note_request)),
            asyncio.create_task(self._deliver_requests(requests, to_server)),
            asyncio.create_task(self._receive(from_server, replies, lambda: None)),
        ]
        try:
            await self._deliver_replies(link, replies, to_client)
        finally:
            _hang_up(to_server)
            for helper in helpers:
                helper.cancel()
            await asyncio.gather(*helpers, return_exceptions=True)

    async def _receive(
        self, reader: asyncio.StreamReader, in_flight: _InFlight, on_data: Callable[[], None]
    ) -> None:
        with suppress(OSError):
            while data := await reader.read(65536):
                on_data()
                await in_flight.put((time.monotonic() + self.delay, data))
        await in_flight.put((time.monotonic() + self.delay, b""))

    async def _deliver_requests(self, requests: _InFlight, server: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while data := await _next_due(requests, self._requests_flow):
                server.write(data)
                await server.drain()
            server.write_eof()

    async def _deliver_replies(
        self, link: _Link, replies: _InFlight, client: asyncio.StreamWriter
    ) -> None:
        client.transport.set_write_buffer_limits(0)  # so that hanging up loses nothing
        with suppress(OSError):
            while (data := await _next_due(replies, self._replies_flow)) and not link.loses_reply:
                self.round_trips += link.awaits_reply
                link.awaits_reply = False
                client.write(data)
                await client.drain()


async def _next_due(in_flight: _InFlight, flow: asyncio.Event) -> bytes:
    due, data = await in_flight.get()
    if (remaining := due - time.monotonic()) > 0:
        await asyncio.sleep(remaining)
    await flow.wait()
    return data


def _hang_up(writer: asyncio.StreamWriter) -> None:
    # Closing alone would not end a socket that a forked child also holds.
    with suppress(OSError):
        writer.get_extra_info("socket").shutdown(socket.SHUT_RDWR)
    writer.transport.abort()


def _address(dsn: str) -> tuple[str, int]:
    params = conninfo_to_dict(dsn)
    host = str(params.get("host", ""))
    if not host or host.startswith(("/", "@")) or "," in host or "hostaddr" in params:
        raise ValueError("a Proxy forwards to one TCP host: give it as host= in the DSN")
    return host, int(params.get("port") or 5432)
