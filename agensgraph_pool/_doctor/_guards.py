"""Runs each guard's proof on the user's server: bare, and through the pool."""

from typing import Any

import psycopg

from .. import ConnectionPool
from .._proofs import PROOFS, run
from ._connect import connect
from ._model import DoctorError
from ._report import Report


def try_guards(dsn: str) -> list[Report]:
    with connect(dsn) as bare:
        if not bare.info.parameter_status("agversion"):
            raise DoctorError("this is plain PostgreSQL, which has no Cypher to guard")
        if bare.execute("SELECT pg_backend_pid()").fetchone() != (bare.info.backend_pid,):
            raise DoctorError("the proofs prepare statements: give the DSN of the server itself")
        bare.prepare_threshold = 5
        pool = ConnectionPool(dsn, min_size=1, kwargs={"autocommit": True})
        with pool, pool.connection() as guarded:
            return [_try(name, bare, guarded) for name in PROOFS]


def _try(name: str, bare: psycopg.Connection[Any], guarded: psycopg.Connection[Any]) -> Report:
    if (proof := PROOFS[name]).needs:
        return {"guard": name, "fault": "not tried", "answer": f"(it takes {proof.needs})"}
    fault = "absent" if proof.accepts(run(proof, bare)) else "present"
    if not proof.accepts(answer := run(proof, guarded)):
        answer = f"WRONG: {answer} in place of {proof.right}"
    return {"guard": name, "fault": fault, "answer": "right" if answer == proof.right else answer}
