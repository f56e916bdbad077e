import json

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from agensgraph_pool._cli import main
from agensgraph_pool._proofs import PROOFS, Proof
from agensgraph_pool.testing import PgBouncer, Server
from tests.driving import ask

CATALOG = "SELECT (SELECT count(*) FROM pg_class) || ' ' || (SELECT count(*) FROM pg_namespace)"


@pytest.mark.cypher
def test_it_tries_every_harmless_proof_and_leaves_the_server_as_it_was(dsn, capsys):
    with psycopg.connect(dsn, autocommit=True) as witness:  # A crash would end it.
        before = witness.execute(CATALOG).fetchone()
        assert main(["guards", dsn, "--json"]) == 0
        assert witness.execute(CATALOG).fetchone() == before
    guards = {each.pop("guard"): each for each in json.loads(capsys.readouterr().out)}
    assert list(guards) == list(PROOFS)
    assert guards["max-min"]["answer"] == "right"
    assert guards["arrow-comment"] == {"fault": "present", "answer": "refused"}
    assert guards["add-map"] == {"fault": "not tried", "answer": "(it takes a crash)"}
    assert guards["lost-update"]["fault"] == "not tried"


@pytest.mark.cypher
def test_a_wrong_answer_is_shown_and_fails_the_command(dsn, capsys, monkeypatch):
    proofs = {"sound": Proof("RETURN 1", [1]), "unsound": Proof("RETURN 1", [2])}
    monkeypatch.setattr("agensgraph_pool._doctor._guards.PROOFS", proofs)
    monkeypatch.setenv("AGENSGRAPH_DSN", dsn)
    assert main(["guards"]) == 1
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]] == [
        "sound absent right",
        "unsound present WRONG: [1] in place of [2]",
    ]


@pytest.mark.cypher
def test_it_says_why_it_cannot_run(server, dsn, capsys):
    ask(dsn, "CREATE ROLE proves_nothing LOGIN")
    with PgBouncer(server) as bouncer:
        for target, cause in [
            (make_conninfo(dsn, user="proves_nothing", password="hunter2"), "permission denied"),
            (bouncer.dsn_for(dsn), "give the DSN of the server itself"),
            ("postgresql://app:hunter2@a@b/c", "malformed"),
        ]:
            assert main(["guards", target]) == 2
            out, err = capsys.readouterr()
            assert cause in err and "hunter2" not in err and not out
    ask(dsn, "DROP ROLE proves_nothing")


def test_it_refuses_plain_postgresql(dsn, capsys):
    if Server().has_cypher:
        pytest.skip("the server is AgensGraph")
    assert main(["guards", dsn]) == 2
    assert "plain PostgreSQL" in capsys.readouterr().err
