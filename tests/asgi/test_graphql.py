import pytest

from agensgraph_fastapi import set_rollback
from tests.asgi.serving import sell, sold

strawberry = pytest.importorskip("strawberry")

from strawberry.extensions import SchemaExtension  # noqa: E402
from strawberry.fastapi import GraphQLRouter  # noqa: E402

pytestmark = pytest.mark.anyio


class RollBackOnErrors(SchemaExtension):
    def on_operation(self):
        yield
        result = self.execution_context.result
        if result and result.errors:
            set_rollback(self.execution_context.context["request"])


@strawberry.type
class Query:
    name: str = "box office"


@strawberry.type
class Mutation:
    @strawberry.mutation
    async def sell(self, info: strawberry.Info, number: int) -> int | None:
        if number < 0:
            raise ValueError("no such seat")
        await sell(info.context["conn"], number)
        return number


async def test_an_error_inside_a_200_rolls_the_whole_mutation_back(service, dsn):
    s = service()

    async def context(conn=s.conn):
        return {"conn": conn}

    schema = strawberry.Schema(Query, Mutation, extensions=[RollBackOnErrors])
    s.app.include_router(GraphQLRouter(schema, context_getter=context), prefix="/graphql")
    async with s.serving() as client:
        for first, second in ((1, 2), (3, -1)):
            query = f"mutation {{ a: sell(number: {first}) b: sell(number: {second}) }}"
            answer = await client.post("/graphql", json={"query": query})
            assert (answer.status_code, "errors" in answer.json()) == (200, second < 0)
    assert sold(dsn) == [1, 2]
