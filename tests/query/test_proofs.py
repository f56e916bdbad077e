"""Each guard's proof, on the bare server and through the pool."""

import re
import time
from pathlib import Path

import psycopg
import pytest

import agensgraph_pool
from agensgraph_pool._proofs import CRASH, DATA, PROOFS, REFUSED, run
from agensgraph_pool._query.server_faults import GUARDS
from agensgraph_pool.testing import Server
from tests.query.client import SPILL

PAGE = (Path(__file__).parents[2] / "docs/server-faults.md").read_text()


@pytest.fixture(scope="module")
def expendable():
    """A server that these tests may crash."""
    with Server() as server:
        yield server.create_database(None)


def when_up(dsn):
    for _ in range(3000):
        try:
            return psycopg.connect(dsn, autocommit=True)
        except psycopg.OperationalError:
            time.sleep(0.01)
    raise AssertionError("the server did not recover")


@pytest.fixture(scope="module")
def guarded(server, template_dsn):
    dsn = server.create_database(template=template_dsn)
    with agensgraph_pool.ConnectionPool(dsn, min_size=1, kwargs={"autocommit": True}) as pool:
        yield pool
    server.drop_database(dsn)


def test_every_rule_has_a_proof():
    assert list(PROOFS) == list(GUARDS)


def guards_in(table):
    cells = re.findall(r"^\| ((?:`[a-z-]+`,? )+)\|", table, re.MULTILINE)
    return re.findall(r"[a-z-]+", "".join(cells))


def test_every_rule_has_a_row_in_the_manual():
    assert sorted(guards_in(PAGE)) == sorted(GUARDS)


@pytest.mark.cypher
@pytest.mark.parametrize("name", PROOFS)
def test_the_guard_gives_the_right_answer_or_refuses_as_the_manual_says(guarded, name, monkeypatch):
    refuses = name in guards_in(PAGE.partition("**The pool refuses these**")[2])
    for data in DATA, f"{DATA}; {SPILL}":
        monkeypatch.setattr("agensgraph_pool._proofs.DATA", data)
        with guarded.connection() as conn:
            answer = run(PROOFS[name], conn)
            has_ended = GUARDS[name].fixed_in and answer == PROOFS[name].right
            assert has_ended or answer == (REFUSED if refuses else PROOFS[name].right)
            assert conn.execute("SELECT count(*) FROM ag_graph").fetchone() == (1,)


@pytest.mark.cypher
@pytest.mark.parametrize("name", [name for name in PROOFS if PROOFS[name].needs in ("", CRASH)])
def test_the_bare_server_has_the_fault(expendable, name):
    proof = PROOFS[name]
    with when_up(expendable) as conn:
        version, answer = conn.info.parameter_status("agversion"), run(proof, conn)
    assert answer != CRASH or proof.needs == CRASH
    if proof.accepts(answer):
        assert not version.startswith("2.15."), answer
        pytest.skip(f"AgensGraph {version} lacks this fault")
