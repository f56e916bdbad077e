"""The layers for statements and values on a bare connection, with no pool in between."""

import random
import re

import psycopg
import pytest

from agensgraph_pool._query import bind, check_sent, dialect_for, fault_probes
from agensgraph_pool._values import load, register_graph_types
from agensgraph_pool.errors import ParameterError, UnsafeStatement

GRAPH = """
    CREATE (:v {k: 1, n: 5, name: 'Ann', tags: ['x', 'y']})-[:e {n: 1}]->
        (:v {k: 2, n: 9, name: 'bo'})-[:f {n: 2}]->(:w {k: 3, n: 1, name: 7}), (:v {k: 4, n: 7})
"""
# The server cannot compress this, so a sort of two vertices that hold it goes to disk.
PAD = random.Random(0).randbytes(20_000).hex()
SPILL = f"MATCH (n) WHERE n.k IS NOT NULL SET n.pad = '{PAD}'; SET work_mem = '64kB'"
STORED = "MATCH (n) OPTIONAL MATCH (n)-[r]->(m) RETURN label(n), properties(n), properties(r), m.k"


def outcome(db, send, *arguments):
    """The columns, the rows in order and the graph, or None after an error. A crash fails."""
    try:
        with db.conn.transaction(force_rollback=True):
            result, graph = send(*arguments), db.bare(STORED)
    except psycopg.Error:
        assert not db.conn.closed, arguments
        return None
    return result.keys, [*map(comparable, result.records)], sorted(map(comparable, graph.records))


def comparable(row):
    return re.sub(r"\.0\b", "", repr(row).replace(PAD, "").replace(PAD[:3000], ""))


def dialect(version="2.15.0", absent=(), guard=True, standard_strings=True):
    return dialect_for(
        version, frozenset(absent), guard_updates=guard, standard_strings=standard_strings
    )


analyse, analyse_sent = dialect().analyse, dialect().analyse_sent


def prepared(query, params=None, using=None):
    return (using or dialect()).statement_for(query, params)


def assert_refused(query, cause):
    with pytest.raises(UnsafeStatement, match=cause) as caught:
        bind(analyse(query, False), None, None)
    assert "hunter2" not in str(caught.value)


def refuse_everywhere(query, value, error=ParameterError):
    with pytest.raises(error):
        bind(analyse(query, True), [value], None)
    with pytest.raises(error):
        check_sent(analyse_sent(query.replace("%s", "$1").encode()), [value and b"[1]"], [3802])


class Client:
    def __init__(self, dsn, graph):
        self.conn = psycopg.connect(dsn, autocommit=True)
        register_graph_types(self.conn.adapters)
        if graph:
            self.conn.execute("SELECT set_config('graph_path', %s, false)", [graph])
        self.version = self.conn.info.parameter_status("agversion")
        probes = fault_probes(self.version).items()
        self.absent = {name for name, probe in probes if self.conn.execute(probe).fetchone()[0]}

    def run(self, query, params=None, *, guard=True):
        statement = prepared(query, params, dialect(self.version, self.absent, guard))
        return self._send(statement.text, *bind(statement, params, self.conn))

    def bare(self, query, values=()):
        """Send the text as it is, with any values as jsonb."""
        return self._send(query.encode(), values, [3802] * len(values))

    def _send(self, *arguments):
        result = self.conn.pgconn.exec_params(*arguments)
        if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
        return load(result, self.conn)

    def column(self, query, params=None):
        return [record[0] for record in self.run(query, params).records]

    def value(self, query, params=None):
        [value] = self.column(query, params)
        return value
