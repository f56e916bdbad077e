"""Proxies that choose a server for each client, or meddle with one whole message of its."""

import socket
import threading
import time
from contextlib import suppress

from psycopg.conninfo import conninfo_to_dict, make_conninfo

HOST = "127.0.0.1"


class Listener:
    """Serves each client in a thread, connected to whatever `choose_port()` gives."""

    def __init__(self, dsn):
        self.port = int(conninfo_to_dict(dsn)["port"])
        self._listener = socket.create_server((HOST, 0))
        own_port = self._listener.getsockname()[1]
        self.dsn = make_conninfo(dsn, port=own_port, sslmode="disable", gssencmode="disable")
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def choose_port(self):
        return self.port

    def replies(self, server):
        return iter(lambda: server.recv(65536), b"")

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                arguments = (client, self.choose_port())
                threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def _serve(self, client, port):
        with client, suppress(OSError), socket.create_connection((HOST, port)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = iter(lambda: client.recv(65536), b"")
            forward = threading.Thread(target=_pump, args=(requests, server), daemon=True)
            forward.start()
            _pump(self.replies(server), client)
            forward.join()


def _pump(chunks, target):
    with suppress(OSError):
        for chunk in chunks:
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Meddler(Listener):
    hit = None
    """The type of the message that met the fault."""
    _fault, _countdown = None, -1

    def arm(self, fault, position):
        self.hit, self._fault, self._countdown = None, fault, position

    def disarm(self):
        self._countdown = -1

    def replies(self, server):
        with server.makefile("rb") as stream:
            while len(head := stream.read(5)) == 5:
                message = head + stream.read(int.from_bytes(head[1:]) - 4)
                self._countdown -= 1
                if self._countdown == -1:
                    self.hit = chr(head[0])
                    yield from self._fault(message)
                else:
                    yield message


def drop(message):
    return []


def repeat(message):
    return [message * 2]


def repeat_later(message):
    yield message
    time.sleep(0.005)
    yield message


def delay(message):
    time.sleep(0.005)
    return [message]


def start_copy(message):
    """A CopyOutResponse, after which libpq gives results without end."""
    return [b"H\0\0\0\7\0\0\0", message]
