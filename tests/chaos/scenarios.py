"""What stands between the pools and their data, and the ways in which it fails."""

import time
from contextlib import ExitStack

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo
from psycopg.rows import dict_row

from agensgraph_pool.testing import PgBouncer, Proxy, Server
from tests.driving import ask, backends

from .tenants import ROLE

KILL = """SELECT count(pg_terminate_backend(pid)) FROM (
    SELECT pid FROM pg_stat_activity WHERE datname = current_database()
    AND backend_type = 'client backend' AND pid <> pg_backend_pid()
    ORDER BY state = 'idle', pid LIMIT %s) victims"""


class Direct(ExitStack):
    """The pools, a proxy, the server. Each fault has healed by the time that it returns."""

    pooler = None

    def __init__(self, random, longest_outage):
        super().__init__()
        self.random, self.longest_outage = random, longest_outage
        self.proxies = []

    def start(self):
        self.server = self._start_servers()
        ask(self.server.dsn, f"CREATE ROLE {ROLE}")
        self.database = conninfo_to_dict(self.server.create_database())["dbname"]
        self.pool_dsn = self._route()

    def _start_servers(self):
        return self.enter_context(Server())

    def _route(self):
        return self._proxy_to(self.server).dsn

    def _proxy_to(self, target):
        proxy = self.enter_context(Proxy(make_conninfo(target.dsn, dbname=self.database)))
        self.proxies.append(proxy)
        return proxy

    @property
    def dsn(self):
        """Straight to the primary."""
        return make_conninfo(self.server.dsn, dbname=self.database)

    def connections_left(self):
        return backends(self.dsn)

    def faults(self):
        """Every kind in turn, so that a short run also meets several."""
        while True:
            kinds = [
                *(self.kill_backends, self.fast_restart, self.immediate_restart, self.crash),
                *(self.cut, self.lose_replies, self.silence, self.silence_replies, self.slow_down),
            ]
            self.random.shuffle(kinds)
            for half in (kinds[:4], kinds[4:]):
                yield from self._own_faults()
                yield from half

    def _own_faults(self):
        return []

    def _outage(self, share):
        time.sleep(self.longest_outage * share * self.random.uniform(0.6, 1))

    def kill_backends(self):
        for _ in range(4):
            ask(self.dsn, KILL, [self.random.randint(1, 4)])
            self._outage(0.04)

    def fast_restart(self):
        self.server.stop("fast")
        self._outage(0.2)
        self.server.start()

    def immediate_restart(self):
        self.server.restart("immediate")

    def crash(self):
        self.server.crash()

    def cut(self, replies_only=False, times=3):
        for _ in range(times):
            for proxy in self.proxies:
                proxy.cut(replies_only=replies_only)
            self._outage(0.08)

    def lose_replies(self):
        """Often, because few cuts fall just between a commit and its answer."""
        self.cut(replies_only=True, times=8)

    def silence(self, replies_only=False):
        for proxy in self.proxies:
            proxy.silence(replies_only=replies_only)
        self._outage(1)
        for proxy in self.proxies:
            proxy.resume()

    def silence_replies(self):
        self.silence(replies_only=True)

    def slow_down(self):
        """Then cut, while many requests and replies are on their way."""
        for proxy in self.proxies:
            proxy.delay = 0.01
        self._outage(0.3)
        for proxy in self.proxies:
            proxy.cut()
            proxy.delay = 0


class TransactionPooling(Direct):
    """The pools, a proxy, PgBouncer, the server."""

    mode = "transaction"
    server_connections = 12  # Fewer than the pools have, so that they are shared.

    def _route(self):
        settings = {"default_pool_size": self.server_connections, "server_login_retry": 0}
        self.bouncer = self.enter_context(PgBouncer(self.server, self.mode, settings))
        return self._proxy_to(self.bouncer).dsn

    def connections_left(self):
        """PgBouncer keeps its own connections, which must all be idle."""
        console = {"dbname": "pgbouncer", "autocommit": True, "row_factory": dict_row}
        with psycopg.connect(self.bouncer.dsn, **console) as conn:
            clients = [row["database"] for row in conn.execute("SHOW CLIENTS")]
        return clients.count(self.database) + backends(self.dsn, "state <> 'idle'")

    def _own_faults(self):
        return [self.restart_pgbouncer]

    def restart_pgbouncer(self):
        self.bouncer.restart()


class SessionPooling(TransactionPooling):
    mode = pooler = "session"
    server_connections = 60


class Failover(Direct):
    """The pools know two servers, each behind a proxy. A commit waits until both have it."""

    def _start_servers(self):
        primary = self.enter_context(Server({"synchronous_standby_names": "walreceiver"}))
        self.standby = primary.standby()
        return primary

    def _route(self):
        first, second = self._proxy_to(self.server), self._proxy_to(self.standby)
        hosts = {"host": f"{first.host},{second.host}", "port": f"{first.port},{second.port}"}
        return make_conninfo(first.dsn, **hosts, target_session_attrs="read-write")

    def connections_left(self):
        standby = make_conninfo(self.standby.dsn, dbname=self.database)
        return super().connections_left() + backends(standby)

    def _own_faults(self):
        return [self.fail_over]

    def fail_over(self):
        self.server.stop("immediate")
        self.server, self.standby = self.standby, self.server
        self.server.promote()
        self.standby.follow(self.server)
        self.standby.catch_up()


SCENARIOS = {
    "direct": Direct,
    "pgbouncer-transaction": TransactionPooling,
    "pgbouncer-session": SessionPooling,
    "failover": Failover,
}
