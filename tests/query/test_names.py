"""Keys and labels that the server would not read as they were written."""

import pytest

from agensgraph_pool._query import bind
from agensgraph_pool.errors import ParameterError
from tests.query.client import assert_refused, prepared


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("MATCH (n:" + "é" * 32 + ") RETURN n", "63 bytes"),
        ('MATCH (n) SET n."' + "k" * 64 + '" = 1', "63 bytes"),
        ("CREATE VLABEL " + "k" * 64, "63 bytes"),
        ("MATCH (a) WITH collect(a) AS l RETURN [x IN l[1..] | x.id]", "array_agg"),
        ("MATCH (a) WITH collect(a) AS l UNWIND l AS c RETURN c.k", "array_agg"),
        ("MATCH ()-[r]->() WITH collect(r) AS l RETURN head(l).k", "array_agg"),
        ("MATCH (a) WITH collect(a) AS l UNWIND l AS c CREATE (c)-[:e]->()", "array_agg"),
    ],
)
def test_a_refusal_names_its_own_cause(query, cause):
    assert_refused(query, cause)


@pytest.mark.parametrize(
    "query",
    [
        "UNWIND %s AS row MATCH (p:v) SET p.name = row.displayName",
        "UNWIND %s AS row WITH row.user AS u MERGE (:v {name: u.displayName})",
        "RETURN [x IN %s | x.displayName]",
        "RETURN %s[0].displayName",
    ],
)
def test_a_key_that_folds_away_from_a_parameters_is_refused(query):
    def send(query, row):
        return bind(prepared(query, [[row]]), [[row]], None)[0]

    row = {"displayName": "Ann", "user": {"displayName": "Ann"}}
    with pytest.raises(ParameterError, match=r'Write `\."displayName"`'):
        send(query, row)
    assert send(query.replace("displayName", '"displayName"'), row)
    assert send(query, {"displayname": '"displayName": 1'})
