"""A real PgBouncer in front of a throwaway server."""

import signal
import socket
from collections.abc import Mapping
from typing import Literal

from psycopg.conninfo import make_conninfo

from ._process import Process
from ._programs import find_pgbouncer
from ._server import Server
from ._throwaway import Throwaway


class PgBouncer(Throwaway):
    """Serves every database of `server`. `settings` is its [pgbouncer] section, read at each start.

    It admits the server's superuser, and the roles in `users`, a mapping of name to password.
    """

    def __init__(
        self,
        server: Server,
        mode: Literal["session", "transaction", "statement"] = "transaction",
        settings: Mapping[str, object] | None = None,
        *,
        users: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(settings, signal.SIGKILL)
        self.server = server
        self.mode = mode
        self.users = {server.user: server.password or "", **(users or {})}
        self.dsn = self.dsn_for(server.dsn)
        self._program = find_pgbouncer()

    def dsn_for(self, dsn: str) -> str:
        """The same database and role, reached through PgBouncer."""
        return make_conninfo(dsn, host=self.host, port=self.port)

    def stop(self) -> None:
        # Each gentler signal waits for clients in some release of PgBouncer.
        if self._process:
            self._process.stop(signal.SIGKILL)

    def restart(self) -> None:
        self.stop()
        self.start()

    def _launch(self, process: Process) -> None:
        process.write("users.txt", self._user_list())
        process.write("pgbouncer.ini", self._configuration())
        process.start(self._program, "pgbouncer.ini", ready=self._listens)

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
