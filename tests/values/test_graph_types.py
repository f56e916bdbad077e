import copy
import json
import pickle
from collections.abc import Sequence
from datetime import timedelta
from decimal import Decimal
from ipaddress import ip_address
from math import nan
from typing import Any

import pytest
from fastapi import FastAPI
from fastapi.encoders import jsonable_encoder
from fastapi.testclient import TestClient
from psycopg.types.range import Range
from pydantic import TypeAdapter

import agensgraph_fastapi  # noqa: F401 (it registers encoders)
from agensgraph_pool._values import Edge, GraphId, Path, Result, Vertex, to_json

ADA = Vertex(GraphId("3.1"), "person", {"name": "Ada"})
BO = Vertex(GraphId("3.10"), "person", {})
KNOWS = Edge(GraphId("4.1"), "knows", ADA.id, BO.id, {"since": 10**30})
PATH = Path((ADA, BO), (KNOWS,))
RESULT = Result([(PATH, BO.id, None)], ["p", "id", "nothing"])

ADA_JSON = {"id": "3.1", "label": "person", "properties": {"name": "Ada"}}
BO_JSON = {"id": "3.10", "label": "person", "properties": {}}
KNOWS_JSON = {
    "id": "4.1",
    "label": "knows",
    "start": "3.1",
    "end": "3.10",
    "properties": {"since": 10**30},
}
PATH_JSON = {"vertices": [ADA_JSON, BO_JSON], "edges": [KNOWS_JSON]}
RESULT_JSON = {"records": [[PATH_JSON, "3.10", None]], "keys": ["p", "id", "nothing"]}
CASES = [
    (BO.id, "3.10"),
    (ADA, ADA_JSON),
    (KNOWS, KNOWS_JSON),
    (PATH, PATH_JSON),
    (RESULT, RESULT_JSON),
]


def test_an_id_is_built_from_text_or_from_its_parts():
    graph_id = GraphId(3, 10)
    assert graph_id == GraphId("3.10") == GraphId("03.010") != GraphId("3.1")
    assert (str(graph_id), graph_id.label_id, graph_id.local_id) == ("3.10", 3, 10)
    assert repr(graph_id) == "GraphId('3.10')"


@pytest.mark.parametrize(
    "text", ["", "3", "3.1.1", "-3.1", "3.1\n", "٣.1", "65536.1", f"1.{2**48}"]
)
def test_a_malformed_id_is_refused(text):
    with pytest.raises(ValueError, match="graph id"):
        GraphId(text)


@pytest.mark.parametrize("args", [(3.1,), (3,), ("3", "1"), (True, 1), (None,)])
def test_an_id_is_not_built_from_other_types(args):
    with pytest.raises(TypeError, match="write GraphId"):
        GraphId(*args)


def test_ids_sort_by_number():
    ids = [GraphId(3, 2), GraphId(3, 10), GraphId(10, 1)]
    assert sorted([ids[1], ids[2], ids[0]]) == ids
    assert ids[0] <= ids[1] and ids[2] >= ids[1] and ids[2] > ids[0]


def test_elements_are_equal_and_hash_by_id():
    changed = Vertex(id=ADA.id, label="person", properties={"name": "Ada L."})
    assert changed == ADA and not (changed != ADA)  # noqa: SIM202
    assert ADA != BO
    assert Edge(ADA.id, "knows", ADA.id, ADA.id, {}) != ADA
    assert len({ADA, changed, BO, PATH, Path((changed, BO), (KNOWS,))}) == 3


def test_an_element_cannot_be_assigned_to():
    with pytest.raises(AttributeError):
        ADA.label = "film"


@pytest.mark.parametrize(("value", "expected"), CASES)
def test_values_survive_pickling_and_copying(value, expected):
    for twin in pickle.loads(pickle.dumps(value)), copy.deepcopy(value):
        assert (twin, repr(twin)) == (value, repr(value))


@pytest.mark.parametrize(("value", "expected"), CASES)
def test_every_way_to_json_agrees(value, expected):
    assert json.loads(to_json({"in": [value]})) == {"in": [expected]}
    assert json.loads(json.dumps(jsonable_encoder({"in": [value]}))) == {"in": [expected]}
    assert json.loads(TypeAdapter(type(value)).dump_json(value, warnings="error")) == expected
    assert json.loads(TypeAdapter(dict[str, Any]).dump_json({"in": [value]})) == {"in": [expected]}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ({"_salt": 1}, {"_salt": 1}),
        (Vertex(BO.id, "person", {"_salt": 1}), BO_JSON | {"properties": {"_salt": 1}}),
        (Decimal("1234567890123456789.90"), "1234567890123456789.90"),
        (b"\xff\xff", "//8="),
        (nan, None),
        (timedelta(days=32), "P32D"),
        (ip_address("127.0.0.1"), "127.0.0.1"),
        (Range(1, 5), "[1, 5)"),
    ],
)
def test_every_way_to_json_agrees_on_a_cell(cell, expected):
    test_every_way_to_json_agrees(
        Result([(cell,)], ["c"]), {"records": [[expected]], "keys": ["c"]}
    )


def test_a_route_can_leave_out_a_property():
    app = FastAPI()

    @app.get("/", response_model_exclude={"vertices": {"__all__": {"properties": {"name"}}}})
    def path() -> Path:
        return PATH

    vertices = [ADA_JSON | {"properties": {}}, BO_JSON]
    assert TestClient(app).get("/").json() == PATH_JSON | {"vertices": vertices}


def test_pydantic_reads_a_path_back():
    path = TypeAdapter(Path).validate_json(to_json(PATH))
    assert repr(path) == repr(PATH)


def test_fastapi_takes_an_id_from_the_url_and_documents_the_types():
    app = FastAPI()

    @app.get("/{graph_id}")
    def vertex(graph_id: GraphId) -> Vertex:
        return Vertex(graph_id, type(graph_id).__name__, {})

    client = TestClient(app)
    assert client.get("/3.10").json() == {"id": "3.10", "label": "GraphId", "properties": {}}
    assert client.get("/three").status_code == client.get("/99999.1").status_code == 422
    answer = app.openapi()["paths"]["/{graph_id}"]["get"]["responses"]["200"]
    schema = answer["content"]["application/json"]["schema"]
    assert schema["required"] == ["id", "label", "properties"]
    assert schema["properties"]["id"]["type"] == "string"


def test_a_result_is_a_sequence_of_its_records():
    result = Result([(1, "a"), (2, "b")], ["n", "s"])
    assert isinstance(result, Sequence)
    assert [*result] == result[:] == [*reversed(result)][::-1] == result.records
    assert (len(result), result[-1], result.index((2, "b"))) == (2, (2, "b"), 1)
    assert (1, "a") in result
    assert not Result([], ["n"])
