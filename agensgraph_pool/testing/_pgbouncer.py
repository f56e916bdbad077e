"""A real PgBouncer in front of a throwaway server."""

import signal
import socket
from collections.abc import Mapping
from typing import Literal, Self

from psycopg.conninfo import make_conninfo

from ._process import HOST, Process, free_port
from ._programs import find_pgbouncer
from ._server import Server


class PgBouncer:
    """Serves every database of `server`. `settings` is its [pgbouncer] section, read at each start.

    It admits the server's superuser, and the roles in `users`, a mapping of name to password.
    """

    host = HOST

    def __init__(
        self,
        server: Server,
        mode: Literal["session", "transaction", "statement"] = "transaction",
        settings: Mapping[str, object] | None = None,
        *,
        users: Mapping[str, str] | None = None,
    ) -> None:
        self.server = server
        self.mode = mode
        self.settings = dict(settings or {})
        self.users = {server.user: server.password or "", **(users or {})}
        self.port = free_port()
        self.dsn = self.dsn_for(server.dsn)
        self._program = find_pgbouncer()
        self._process: Process | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def log(self) -> str:
        return self._process.log if self._process else ""

    def dsn_for(self, dsn: str) -> str:
        """The same database and role, reached through PgBouncer."""
        return make_conninfo(dsn, host=self.host, port=self.port)

    def start(self) -> None:
        if self._process is None:
            self._process = Process(signal.SIGKILL)
        if not self._process.running:
            self._process.write("users.txt", self._user_list())
            configuration = self._process.write("pgbouncer.ini", self._configuration())
            self._process.start(self._program, configuration, ready=self._listens)

    def stop(self) -> None:
        # Each gentler signal waits for clients in some release of PgBouncer.
        if self._process:
            self._process.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def close(self) -> None:
        if self._process:
            self._process.close()
            self._process = None

    def _configuration(self) -> str:
        settings = {
            "listen_addr": self.host,
            "unix_socket_dir": "",
            "pool_mode": self.mode,
            "auth_type": "scram-sha-256" if self.server.password else "trust",
            "auth_file": "users.txt",
            "admin_users": self.server.user,
            "max_client_conn": 500,
            # The default of 15 seconds would outlast most tests of a restart.
            "server_login_retry": 0.1,
            **self.settings,
            "listen_port": self.port,
        }
        lines = ["[databases]", f"* = host={self.server.host} port={self.server.port}"]
        lines += ["[pgbouncer]", *(f"{name} = {value}" for name, value in settings.items())]
        return "\n".join(lines) + "\n"

    def _user_list(self) -> str:
        return "".join(f"{_quote(name)} {_quote(secret)}\n" for name, secret in self.users.items())

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((self.host, self.port)) == 0


def _quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'
