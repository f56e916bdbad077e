import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import psycopg
import pytest

from agensgraph_pool import Deadline, errors
from tests.chaos import __main__ as command
from tests.chaos.ledger import ALLOWED_LATENESS, Fault, Ledger, Stored
from tests.chaos.tenants import ADD_NOTE, BARE, WITNESSED, create_tenants
from tests.chaos.trial import Trial


class Books:
    """A ledger, and real tenants whose data a test can make disagree with it."""

    def __init__(self, dsn, has_cypher):
        self.dsn, self.ledger = dsn, Ledger()
        self.tenants = create_tenants(dsn, has_cypher)

    def tell(self, error=None, entries=1, counter=None):
        """Record a write of tenant 0 that ended with `error`, and give its keys."""
        try:
            with self.ledger.writing(0, "a test", entries, counter) as keys:
                if error:
                    raise error
        except psycopg.Error:
            pass
        return keys

    def run(self, statement, *params, tenant=0):
        with psycopg.connect(self.dsn) as conn:
            conn.execute(self.tenants[tenant].enter)
            conn.execute(getattr(self.tenants[tenant].entered, statement), params)

    def faults(self):
        self.ledger.audit({tenant.number: tenant.read(self.dsn) for tenant in self.tenants})
        return {fault for fault, _ in self.ledger.violations}


@pytest.fixture
def books(dsn, server):
    return Books(dsn, server.has_cypher)


def test_a_short_run_through_faults_keeps_every_promise(monkeypatch):
    """In a process of its own, since it configures Django. Each kind of job runs at least once."""
    monkeypatch.setenv("CHAOS_ALLOWED_LATENESS", "5")  # It shares the cores with the whole suite.
    arguments = [sys.executable, "-m", "tests.chaos", "--scenario", "direct", "--seconds", "3"]
    run = subprocess.run(arguments, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    for row in ("faults injected", "writes acknowledged", "writes failed"):
        assert int(re.search(rf"{row} +(\d+)", run.stdout)[1]) > 0


@pytest.mark.tooling
@pytest.mark.parametrize(
    ("error", "copies", "faults"),
    [
        (None, 1, set()),
        (None, 0, {Fault.LOST}),
        (None, 2, {Fault.DOUBLED}),
        (errors.DeadlineExceeded, 0, set()),
        (errors.DeadlineExceeded, 1, {Fault.UNWANTED}),
        (errors.CommitUnknown, 0, set()),
        (errors.CommitUnknown, 1, set()),
        (errors.CommitUnknown, 2, {Fault.DOUBLED}),
    ],
)
def test_a_write_must_be_stored_as_often_as_its_author_was_told(books, error, copies, faults):
    [key] = books.tell(error)
    for _ in range(copies):
        books.run("add", key, 0)
    assert books.faults() == faults


@pytest.mark.tooling
def test_a_status_must_agree_with_what_is_stored():
    expected = {(200, 0): Fault.LOST, (303, 1): Fault.UNWANTED, (503, 1): Fault.UNWANTED}
    for status, copies in product((200, 303, 500, 503, 504), (0, 1)):
        ledger = Ledger()
        write = ledger.begin(0, "a test")
        ledger.answered(status, [write])
        ledger.audit({0: Stored([(write.keys[0], 0)] * copies)})
        found = [fault for fault, _ in ledger.violations]
        assert found == ([expected[status, copies]] if (status, copies) in expected else [])


@pytest.mark.tooling
def test_a_503_after_a_write_that_committed_by_itself_is_noticed(books):
    books.run("add", *books.tell(), 0)
    books.ledger.answered(503, [], on_their_own=books.ledger.writes)
    assert books.faults() == {Fault.UNWANTED}


@pytest.mark.tooling
@pytest.mark.parametrize("dropped", [None, "role", "app.tenant"])
def test_a_write_that_lost_its_role_or_its_setting_is_noticed(books, dropped):
    with psycopg.connect(books.dsn) as conn:
        for name, value in books.tenants[0].settings.items():
            if name != dropped:
                conn.execute("SELECT set_config(%s, %s, true)", (name, str(value)))
        conn.execute(ADD_NOTE, (*books.tell(), 0))
    assert books.faults() == ({Fault.FOREIGN} if dropped else set())


@pytest.mark.tooling
def test_half_of_a_transaction_is_noticed(books):
    books.run("add", books.tell(errors.CommitUnknown, entries=2)[0], 0)
    assert books.faults() == {Fault.TORN}


@pytest.mark.tooling
def test_a_row_in_another_tenants_graph_is_noticed(books):
    [key] = books.tell(errors.CommitUnknown)
    books.run("add", key, 0, tenant=1)
    assert books.faults() == {Fault.FOREIGN}


@pytest.mark.tooling
def test_a_read_of_another_tenants_row_is_noticed(books):
    books.ledger.saw(0, [0, 1], "a test")
    assert books.faults() == {Fault.FOREIGN}


@pytest.mark.tooling
@pytest.mark.parametrize(("increments", "right"), [(0, False), (1, True), (2, True), (3, False)])
def test_a_counter_must_lie_between_what_is_certain_and_what_is_possible(books, increments, right):
    for error in (None, errors.CommitUnknown, errors.DeadlineExceeded):
        books.tell(error, entries=0, counter=BARE)
    for _ in range(increments):
        books.run("increment", BARE)
    assert books.faults() == (set() if right else {Fault.MISCOUNTED})


@pytest.mark.tooling
def test_an_increment_lost_from_a_stored_transaction_is_noticed(books):
    [key] = books.tell(errors.CommitUnknown, counter=WITNESSED)
    books.run("add", key, 0)
    assert books.faults() == {Fault.MISCOUNTED}


@pytest.mark.tooling
def test_a_late_ending_and_a_strange_error_are_noticed():
    ledger, overrun = Ledger(), Deadline(60)
    overrun.extend(-61 - ALLOWED_LATENESS)
    ledger.ended("in time", Deadline(60), errors.PoolTimeout())
    ledger.ended("late", overrun)
    ledger.ended("strange", Deadline(60), KeyError())
    assert [fault for fault, _ in ledger.violations] == [Fault.LATE, Fault.UNDOCUMENTED]


@pytest.mark.tooling
def test_a_violation_is_printed_and_fails_the_command(books, monkeypatch, capsys):
    books.tell()
    books.faults()
    monkeypatch.setattr(command, "run_trial", lambda name, *_: Trial(name, books.ledger))
    assert command.main(["--scenario", "direct"]) == 1
    assert "direct, lost writes: keys [1] of tenant 0" in capsys.readouterr().out
