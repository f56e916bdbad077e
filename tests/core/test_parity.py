"""Random programs, run on a handle and on plain psycopg, must do the same.

`Reference` and `Writer.allows` hold the deliberate differences. A long run:
PARITY_PROGRAMS=2000 PARITY_SEED=7 pytest tests/core/test_parity.py
"""

import os
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from pprint import pformat
from random import Random

import psycopg
import pytest
from psycopg.pq import TransactionStatus

from agensgraph_pool import errors
from agensgraph_pool.testing import PgBouncer
from tests.driving import Blocking, value

PROGRAMS = int(os.environ.get("PARITY_PROGRAMS", "20"))
SEED = os.environ.get("PARITY_SEED", "0")
SETTINGS = {"role": "pg_monitor", "app.tenant": "1"}

# A sequence counts the statements that ran without the settings, since no rollback undoes that.
SCHEMA = """
CREATE SEQUENCE strays;
CREATE SEQUENCE tenant;
CREATE FUNCTION checked(any_tenant bool = false) RETURNS bool LANGUAGE sql AS $$
    SELECT CASE WHEN current_user = 'pg_monitor' AND (any_tenant OR
        current_setting('app.tenant', true) = (SELECT last_value::text FROM tenant))
    THEN true ELSE nextval('strays') > 0 END $$;
CREATE TABLE t (n int UNIQUE INITIALLY DEFERRED CHECK (n > 0), ok bool DEFAULT checked());
CREATE VIEW v AS SELECT n FROM (SELECT n FROM t UNION ALL SELECT 0) AS _ WHERE checked() ORDER BY n;
CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS
    $$ BEGIN PERFORM checked(true); RETURN NULL; END $$;
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON t INITIALLY DEFERRED
    FOR EACH ROW EXECUTE FUNCTION at_commit();
GRANT ALL ON t, v, strays, tenant TO PUBLIC"""
READ = "SELECT n FROM v"
INSERT = "INSERT INTO t VALUES (%s)"
SAVEPOINTS = ["SAVEPOINT a", "SAVEPOINT a", "RELEASE a", "ROLLBACK TO a", "ROLLBACK TO a"]
ENDS = ["BEGIN", "BEGIN", "COMMIT", "ROLLBACK", "COMMIT AND CHAIN", "ROLLBACK AND CHAIN"]


@dataclass(frozen=True)
class Writer:
    """Writes programs: lists of steps, each a method of `Runner` and its arguments."""

    random: Random
    numbers: count
    bounced: bool
    compared: bool
    in_block: bool = False
    in_pipeline: bool = False
    depth: int = 0

    def allows(self, texts, bundled):
        """Whether a handle promises to treat this transaction control as psycopg does."""
        if not self.compared:
            return True
        return not (self.in_block or (self.bounced and (bundled or texts is SAVEPOINTS)))

    def number(self, spared=False):
        """-1 fails at once. A second 1 fails at the commit, which psycopg mishandles in places."""
        clashes = 0 if self.compared and (spared or self.in_pipeline) else 2
        return self.random.choices([next(self.numbers), -1, 1], [12, 1, clashes])[0]

    def text(self, bundled=False):
        insert = INSERT % self.number()
        choices = [
            [READ],
            [insert, insert + " RETURNING n"],
            ["SELECT 1 / 0", "SELEC", "SHOW port"],
        ]
        choices += [texts for texts in (SAVEPOINTS, ENDS) if self.allows(texts, bundled)]
        (texts,) = self.random.choices(choices, [4, 6, 1, 2, 3][: len(choices)])
        return self.random.choice(texts)

    def some(self, make, most=3):
        return [make() for _ in range(self.random.randint(1, most))]

    def body(self, **changes):
        inner = replace(self, depth=self.depth + 1, **changes)
        return inner.some(inner.step, 4)[self.random.random() < 0.1 :]

    def step(self):
        pick = self.random.choice
        kinds = ["execute"] * 4 + ["executemany", "commit", "rollback", "query", "autocommit"]
        kinds += ["block", "block", "block", "pipeline"] * (self.depth < 3)
        kinds += ["tenant", "tenant", "manage", "detach"] * (not self.compared)
        kinds += ["loop"] * (not (self.compared or self.depth))
        if self.in_pipeline:
            kinds += ["batch", "batch", "batch"]
        else:
            kinds += ["script", "script", "copy_in", "copy_out", "stream", "rows", "named_cursor"]
        match kind := pick(kinds):
            case "execute":
                return kind, self.text(self.in_pipeline), pick([None, None, True])
            case "query":
                return kind, self.text(self.in_pipeline)
            case "script":
                return kind, "; ".join(self.text(True) for _ in range(pick([2, 3, 4])))
            case "batch":
                texts = tuple(self.some(lambda: self.text(True)))
                return kind, texts, pick(["sync", "sync", "query"])
            case "executemany" | "copy_in":
                return kind, tuple(self.some(lambda: self.number(kind == "executemany")))
            case "tenant":
                return kind, next(self.numbers)
            case "stream":
                return kind, pick([READ, READ, self.write(), "SELECT 1 / 0"]), pick([1, 99])
            case "rows":
                return kind, pick([READ, self.write(spared=True)])
            case "loop":
                return kind, [step for step in self.body() if "'tenant'" not in repr(step)]
            case "autocommit" | "detach":
                return kind, pick([False, True])
            case "block":
                name = pick([None, None, "a", "step", "step"])
                ending = pick(["end", "end", "end", "raise", "rollback", "force", "fail"])
                return kind, name, ending, self.body(in_block=True)
            case "pipeline":
                return kind, pick(["end", "end", "raise", "fail"]), self.body(in_pipeline=True)
        return (kind,)

    def write(self, spared=False):
        return INSERT % self.number(spared) + " RETURNING n"

    def program(self):
        start = ("autocommit", self.random.random() < 0.5)
        return [start, *self.some(self.step, 8), ("commit",)]


@contextmanager
def closed_after(rows):
    try:
        yield rows
    finally:
        if isinstance(rows, Blocking):
            rows._call(rows.target.aclose)
        else:
            rows.close()


class Runner:
    """Runs a program, and notes each step's outcome and the status after it."""

    def __init__(self, conn, owner):
        self.conn, self.owner, self.trace, self.pipelines = conn, owner, [], []

    def run(self, steps):
        for kind, *arguments in steps:
            try:
                outcome = getattr(self, kind)(*arguments)
            except (psycopg.Error, KeyError) as error:
                outcome = type(error).__name__
            if self.pipelines:  # When an error arrives is a matter of luck until a sync.
                try:
                    self.pipelines[-1].sync()
                except psycopg.Error as error:
                    outcome = outcome or type(error).__name__
            self.trace.append((kind, outcome, self.conn.info.transaction_status.name))
        return self.trace

    def execute(self, text, prepare=None):
        cursor = self.conn.execute(text, prepare=prepare)
        if self.pipelines:
            self.pipelines[-1].sync()
        return cursor.statusmessage, cursor.rowcount, cursor.description and cursor.fetchall()

    script = execute

    def query(self, text):
        return self.conn.execute_query(text).records

    def batch(self, texts, ending):
        try:
            for text in texts:
                self.conn.execute(text)
        except errors.TransactionAborted:  # Unless an earlier statement's error came first.
            self.pipelines[-1].sync()
            raise
        return self.query(READ) if ending == "query" else None

    def executemany(self, numbers):
        self.conn.cursor().executemany(INSERT, [(n,) for n in numbers])

    def copy_in(self, numbers):
        with self.conn.cursor().copy("COPY t (n) FROM STDIN") as copy:
            for number in numbers:
                copy.write_row([number])

    def copy_out(self):
        with self.conn.cursor().copy(f"COPY ({READ}) TO STDOUT") as copy:
            return list(copy.rows())

    def stream(self, text, most):
        with closed_after(self.conn.stream(text, size=2)) as rows:
            return list(islice(rows, most))

    def loop(self, body):
        with closed_after(self.conn.stream(READ + " LIMIT 3", size=1)) as rows:
            for _ in rows:
                self.run(body)

    def manage(self):
        self.conn.managed = True

    def detach(self, commit):
        self.conn.detach(commit=commit)

    def rows(self, text):
        try:
            return list(self.conn.cursor().stream(text))
        finally:
            if isinstance(self.conn, Reference):  # Or libpq gives a pipeline single rows too.
                self.conn.pgconn.exec_(b"")

    def named_cursor(self):
        too_brief = psycopg.errors.NoActiveSqlTransaction, psycopg.errors.InvalidCursorName
        with suppress(*too_brief), self.conn.cursor("named") as cursor:
            return cursor.execute(READ).fetchall()

    def tenant(self, number):
        self.owner.execute("SELECT setval('tenant', %s)", (number,))
        self.conn.settings = SETTINGS | {"app.tenant": str(number)}

    def commit(self):
        self.conn.commit()

    def rollback(self):
        self.conn.rollback()

    def autocommit(self, on):
        self.conn.set_autocommit(on)

    def block(self, name, ending, body):
        with self.conn.transaction(name, force_rollback=ending == "force") as block:
            self.trace.append(("entered", None, self.conn.info.transaction_status.name))
            self.run(body)
            self.leave(ending)
        return block.status.name

    def pipeline(self, ending, body):
        # A handle raises this for an error that luck delivered before its sync.
        with suppress(errors.TransactionAborted), self.conn.pipeline() as pipeline:
            self.pipelines.append(pipeline)
            try:
                self.run(body)
            finally:
                self.pipelines.pop()
            self.leave(ending)

    def leave(self, ending):
        if ending == "fail":
            self.conn.execute(INSERT % -1)
        elif ending == "raise":
            raise KeyError
        elif ending == "rollback":
            raise psycopg.Rollback


class Reference(psycopg.Connection):
    """Plain psycopg, except that it says so when a commit is really a rollback."""

    @property
    def is_aborted(self):
        return self.info.transaction_status == TransactionStatus.INERROR

    def commit(self):
        was_aborted = self.is_aborted
        super().commit()
        if was_aborted:
            raise errors.TransactionAborted

    def execute(self, text, prepare=None, alone=False):
        if self.is_aborted and text.startswith("COMMIT"):
            if not (";" in text or (self._pipeline and not alone)):
                self.rollback()
            raise errors.TransactionAborted
        cursor = super().execute(text)
        if self._pipeline and text.startswith(("BEGIN", "COMMIT", "ROLLBACK")):
            self._pipeline.sync()
        return cursor

    @contextmanager
    def transaction(self, *args, **kwargs):
        if self.is_aborted:
            raise psycopg.errors.InFailedSqlTransaction
        with super().transaction(*args, **kwargs) as block:
            yield block
            if self._pipeline:
                self._pipeline.sync()
            if self.is_aborted and not block.force_rollback:
                raise errors.TransactionAborted

    def execute_query(self, text):
        if self._pipeline:
            self._pipeline.sync()
        cursor = self.execute(text, alone=True)
        if self._pipeline:
            self._pipeline.sync()
        return Records(cursor.fetchall() if cursor.description else [])

    def stream(self, text, size):
        yield from self.execute(text).fetchall()


@dataclass
class Records:
    records: list


class Bench:
    """One database, with a pool and a reference connection to it."""

    def __init__(self, pool, dsn, settings):
        self.pool, self.settings = pool, settings
        self.owner = psycopg.connect(dsn, autocommit=True)
        self.owner.execute(SCHEMA)
        self.reference = Reference.connect(dsn, prepare_threshold=None, autocommit=True)
        self.reference.execute("SET ROLE pg_monitor; SET app.tenant = 1")

    def close(self):
        self.owner.close()
        self.reference.close()

    def take_rows(self):
        return sorted(self.owner.execute("DELETE FROM t RETURNING n"))

    def on_reference(self, program):
        self.reference.autocommit = False
        trace = Runner(self.reference, self.owner).run(program)
        self.reference.rollback()
        return [*trace, self.take_rows()]

    def on_handle(self, program):
        conn = self.pool.getconn(timeout=20 if len(program) % 2 else None, settings=self.settings)
        try:
            trace = Runner(conn, self.owner).run(program)
            is_broken, owns_up = conn.closed, conn.may_have_committed
        finally:
            self.pool.putconn(conn)
        rows = self.take_rows()
        if is_broken or (rows and not owns_up):
            trace.append(("is_broken, may_have_committed", is_broken, owns_up))
        return [*trace, rows]

    def strayed(self):
        was_called = value(self.owner, "SELECT is_called FROM strays")
        self.owner.execute("SELECT setval('strays', 1, false), setval('tenant', 1)")
        return was_called and self.settings

    def difference(self, program):
        ours, theirs = self.on_handle(program), self.on_reference(program)
        if self.strayed():
            return "a statement ran without the settings"
        pairs = zip(ours, theirs, strict=False)
        return next((f"handle {a}, psycopg {b}" for a, b in pairs if a != b), None)

    def stray(self, program):
        self.on_handle(program)
        return self.strayed() and "a statement ran without the settings"


def simpler(steps):
    """The programs that have one step less."""
    for place, step in enumerate(steps):
        before, after = steps[:place], steps[place + 1 :]
        yield before + after
        if isinstance(body := step[-1], list):
            yield before + body + after
            yield from ([*before, (*step[:-1], less), *after] for less in simpler(body))


def check(find_fault, writer):
    for _ in range(PROGRAMS):
        if find_fault(program := writer.program()):
            with suppress(StopIteration):
                while True:
                    program = next(filter(find_fault, simpler(program)))
            pytest.fail(f"{find_fault(program)}\n{pformat(program, width=120)}", pytrace=False)


@pytest.fixture(scope="module")
def bouncer(server):
    with PgBouncer(server, "transaction") as bouncer:
        yield bouncer


@pytest.fixture
def start(request, pools, dsn, bouncer):
    benches = []

    def start(route, settings, compared):
        bounced = route == "pgbouncer"
        pool = pools.open(bouncer.dsn_for(dsn) if bounced else dsn)
        benches.append(Bench(pool, dsn, settings))
        return benches[0], Writer(Random(SEED + request.node.name), count(2), bounced, compared)

    yield start
    for bench in benches:
        bench.close()


@pytest.mark.parametrize("route", ["direct", "pgbouncer"])
def test_a_handle_does_what_psycopg_does(start, route):
    bench, writer = start(route, None, compared=True)
    check(bench.difference, writer)


@pytest.mark.parametrize("route", ["direct", "pgbouncer"])
def test_no_statement_runs_without_the_borrows_settings(start, route):
    bench, writer = start(route, SETTINGS, compared=False)
    check(bench.stray, writer)
