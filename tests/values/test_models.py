import dataclasses
import json
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import BaseModel, Field, computed_field

import agensgraph_fastapi  # noqa: F401 (it registers encoders)
from agensgraph_pool import Edge, GraphId, Result, Vertex, to_json
from agensgraph_pool._values.encoding import Unencodable, encode_value
from agensgraph_pool.errors import MultipleResultsFound, NoResultFound

SEEN = datetime(2024, 1, 2, tzinfo=UTC)


class Person(BaseModel):
    id: int
    first_name: str = Field(alias="firstName")
    seen: datetime | None = None

    @computed_field
    @property
    def initial(self) -> str:
        return self.first_name[0]


@dataclasses.dataclass
class Ticket:
    price: Decimal
    holder: Person


ADA = Person(id=7, firstName="Ada", seen=SEEN)


def test_a_result_is_read_as_sqlalchemy_reads_one():
    none, one, two = (Result([(1, "a"), (2, "b")][:count], ["n", "s"]) for count in range(3))
    assert [each.scalar() for each in (none, one, two)] == [None, 1, 1]
    assert two.scalars() == two.scalars().all() == [1, 2]
    assert (two.scalars(1).first(), none.scalars().first()) == ("a", None)
    assert (one.one(), one.scalars().one(), none.scalars().one_or_none()) == ((1, "a"), 1, None)
    assert one.mappings().one() == {"n": 1, "s": "a"}
    assert to_json(one.mappings()) == b'[{"n":1,"s":"a"}]'
    with pytest.raises(NoResultFound):
        none.one()
    for read in two.one, two.mappings().one_or_none:
        with pytest.raises(MultipleResultsFound):
            read()


def test_mappings_lose_no_column():
    with pytest.raises(ValueError, match="AS"):
        Result([(1, 2)], ["name", "name"]).mappings()


def test_a_model_is_stored_as_the_same_map_is():
    person = {"id": 7, "firstName": "Ada", "seen": SEEN}
    assert encode_value(ADA) == encode_value(person)
    price = Decimal("9.50")
    assert encode_value([Ticket(price, ADA)]) == encode_value([{"price": price, "holder": person}])
    with pytest.raises(Unencodable, match="instance"):
        encode_value(Person)


@pytest.mark.cypher
def test_a_model_makes_the_round_trip(db):
    for _ in range(2):
        vertex = db.value("MERGE (n:person %s) RETURN n", [ADA])
    assert Person.model_validate(vertex) == ADA
    assert db.value("MATCH (n:person) RETURN count(n)") == 1


def test_a_route_can_answer_with_a_model_of_an_element():
    properties = {"id": 7, "firstName": "Ada", "secret": "hunter2"}
    vertex = Vertex(GraphId("3.1"), "person", properties)
    edge = Edge(GraphId("4.1"), "knows", vertex.id, vertex.id, properties)
    app = FastAPI()
    app.get("/one", response_model=Person)(lambda: vertex)
    app.get("/all", response_model=list[Person])(
        lambda: Result([(vertex,), (edge,)], ["n"]).scalars()
    )
    expected = {"id": 7, "firstName": "Ada", "seen": None, "initial": "A"}
    with TestClient(app) as client:
        assert client.get("/one").json() == expected
        assert client.get("/all").json() == [expected, expected]


def test_an_element_with_no_properties_is_still_true():
    assert Vertex(GraphId("3.1"), "person", {})


@pytest.mark.cypher
def test_the_official_drivers_values_give_the_same_json(db, dsn, graph):
    adapters = pytest.importorskip("agensgraph.adapters")
    db.run("CREATE (:v {labid: 1})-[:e {k: [1]}]->(:w)")
    query = "MATCH p = (a)-[r]->() RETURN a, r, p, id(a), nodes(p)"
    with psycopg.connect(dsn, options=f"-c graph_path={graph}") as conn:
        adapters.register_text(conn)
        rows = conn.execute(query).fetchall()
    assert type(rows[0][0]) is not Vertex
    ours = db.run(query)
    assert json.loads(to_json({"rows": rows})) == json.loads(to_json({"rows": ours.records}))
    assert json.loads(to_json(rows[0][2])) == json.loads(to_json(ours.records[0][2]))
    assert json.loads(to_json(Result(rows, ours.keys))) == json.loads(to_json(ours))
