"""A throwaway database cluster on loopback."""

import os
import selectors
import shutil
import signal
import subprocess
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from ._cluster import SUPERUSER, create_cluster
from ._process import HOST, TIMEOUT, Process, ServerError
from ._programs import find_server_programs
from ._throwaway import Throwaway

StopMode = Literal["fast", "immediate"]

_DEFAULTS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "fsync": "off",
    "full_page_writes": "off",
    "shared_buffers": "32MB",
    "timezone": "UTC",
    "wal_keep_size": "64MB",
    "wal_retrieve_retry_interval": "100ms",
}


class Server(Throwaway):
    """AgensGraph if `ag_ctl` is on PATH, else the system's PostgreSQL, or the one in `programs`.

    `settings` is its postgresql.conf, read at each start. With no `password` it trusts every role.
    """

    user = SUPERUSER

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        password: str | None = None,
        *,
        programs: str | Path | None = None,
    ) -> None:
        super().__init__(settings, signal.SIGQUIT)
        self.password = password
        self.programs = Path(programs).resolve() if programs else find_server_programs()
        self.has_cypher = (self.programs / "ag_ctl").exists()
        self.dsn = make_conninfo(
            host=self.host, port=self.port, user=self.user, password=password, dbname="postgres"
        )
        self._primary: Server | None = None
        self._standbys: list[Server] = []

    def stop(self, mode: StopMode = "fast") -> None:
        """Stop it and keep its data. An immediate stop skips the checkpoint, like a power cut."""
        signals = {"fast": signal.SIGINT, "immediate": signal.SIGQUIT}
        if mode not in signals:
            raise ValueError(f"mode must be 'fast' or 'immediate', not {mode!r}")
        if self._process:
            self._process.stop(signals[mode])

    def restart(self, mode: StopMode = "fast") -> None:
        self.stop(mode)
        self.start()

    def crash(self) -> None:
        """Kill one backend, which ends every connection, and return once it has recovered."""
        with self._connect() as victim, self._connect() as witness:
            os.kill(victim.info.backend_pid, signal.SIGKILL)
            # Until the server has noticed, it still accepts connections that it is about to end.
            with selectors.DefaultSelector() as selector:
                selector.register(witness, selectors.EVENT_READ)
                selector.select(TIMEOUT)
        self._workspace().wait_until(self._accepts_connections, "the server did not recover")

    def close(self) -> None:
        """Stop it and its standbys, and delete their data."""
        while self._standbys:
            self._standbys.pop().close()
        super().close()

    def create_database(self, graph: str | None = None, *, template: str | None = None) -> str:
        """Make a database, with an empty graph if one is named, and return its DSN.

        It is empty, or a copy of the database whose DSN is `template`, which must not be in use.
        """
        if graph is not None and not self.has_cypher:
            raise ServerError(
                f"the graph {graph!r} needs AgensGraph, and {self.programs} is plain PostgreSQL: "
                "put AgensGraph's bin directory (with ag_ctl) on PATH"
            )
        name = f"test_{uuid.uuid4().hex[:12]}"
        source = sql.Identifier("template1") if template is None else _database_of(template)
        create = sql.SQL("CREATE DATABASE {} TEMPLATE {}").format(sql.Identifier(name), source)
        with self._connect() as conn:
            # PostgreSQL 15 changed the default to a strategy that takes twice as long here.
            strategy = " STRATEGY FILE_COPY" if conn.info.server_version >= 150000 else ""
            conn.execute(create + sql.SQL(strategy))
        if graph is not None:
            with self._connect(name) as conn:
                conn.execute(sql.SQL("CREATE GRAPH {}").format(sql.Identifier(graph)))
        return make_conninfo(self.dsn, dbname=name)

    def drop_database(self, dsn: str) -> None:
        """Drop a database that `create_database` made, ending its connections."""
        self._execute(sql.SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(_database_of(dsn)))

    def standby(self) -> "Server":
        """Start a streaming standby, which is closed with this server at the latest."""
        standby = Server(self.settings, self.password, programs=self.programs)
        self._standbys.append(standby)
        standby.follow(self)
        return standby

    def follow(self, primary: "Server") -> None:
        """Come back on the same port as a standby of `primary`, with a fresh copy of its data."""
        if primary is self:
            raise ValueError("a server cannot follow itself")
        self.stop("immediate")
        process = self._workspace()
        shutil.rmtree(process.directory / "data", ignore_errors=True)
        options = ["--pgdata=data", "--write-recovery-conf", "--checkpoint=fast", "--no-sync"]
        process.run(self.programs / "pg_basebackup", *options, "--dbname", primary.dsn)
        self._primary = primary
        self.start()

    def catch_up(self) -> None:
        """Wait until this standby shows everything that its primary has committed."""
        if self._primary is None:
            raise ServerError("only a standby can catch up: make one with standby() or follow()")
        with psycopg.connect(self._primary.dsn) as conn:
            [(position,)] = conn.execute("SELECT pg_current_wal_flush_lsn()")
        self._workspace().wait_until(
            lambda: self._execute("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", position),
            "the standby did not catch up",
        )

    def promote(self) -> None:
        """Make this standby a primary, and return once it accepts writes."""
        if not self._execute("SELECT pg_promote()"):
            raise ServerError(f"the standby was not promoted. Its log:\n{self.log}")
        self._primary = None

    def _launch(self, process: Process) -> None:
        if not (process.directory / "data").exists():
            create_cluster(process, self.programs, self.password)
        process.write("data/postgresql.conf", self._configuration())
        process.start(self.programs / "postgres", "-D", "data", ready=self._accepts_connections)

    def _configuration(self) -> str:
        settings = {**_DEFAULTS, **self.settings, "port": self.port}
        return "".join(f"{name} = {_quote(value)}\n" for name, value in settings.items())

    def _accepts_connections(self) -> bool:
        # libpq's own ping holds the GIL, which would stall the code under test.
        probe = make_conninfo(host=self.host, port=self.port, user=self.user, dbname="postgres")
        ready = [str(self.programs / "pg_isready"), "--quiet", "--timeout=2", "--dbname", probe]
        return subprocess.run(ready).returncode == 0

    def _connect(self, dbname: str | None = None) -> psycopg.Connection[Any]:
        return psycopg.connect(self.dsn, dbname=dbname, autocommit=True)

    def _execute(self, query: str | sql.Composed, *params: object) -> Any:
        with self._connect() as conn:
            cursor = conn.execute(query, params or None)
            return cursor.fetchall()[0][0] if cursor.description else None


def _database_of(dsn: str) -> sql.Identifier:
    name = conninfo_to_dict(dsn).get("dbname")
    if not name:
        raise ValueError("the DSN names no database: give one that create_database() returned")
    return sql.Identifier(str(name))


def _quote(value: object) -> str:
    text = str(value).replace("\\", "\\\\").replace("'", "''").replace("\n", "\\n")
    return f"'{text}'"
