import pytest

from agensgraph_pool import AsyncConnectionPool, errors
from agensgraph_starlette import PoolMiddleware, get_conn
from tests.asgi.serving import on_uvicorn, run, sell, sold

litestar = pytest.importorskip("litestar")

from litestar import Litestar, Request, Response, get, post  # noqa: E402
from litestar.config.cors import CORSConfig  # noqa: E402
from litestar.middleware import DefineMiddleware  # noqa: E402
from litestar.response import Redirect  # noqa: E402

pytestmark = [pytest.mark.anyio, pytest.mark.filterwarnings("ignore:.*deprecated inferred")]


@post("/sell/{number:int}/{then:str}")
async def sell_one(request: Request, number: int, then: str) -> Response:
    await sell(await get_conn(request), number)
    if then in ("handled", "unhandled"):
        raise KeyError if then == "handled" else ValueError
    return Response("sold", status_code=400 if then == "refuse" else 201)


@pytest.mark.parametrize("wiring", ["wrapped", "listed"])
async def test_litestar_commits_rolls_back_and_answers_as_starlette_does(dsn, wiring):
    pool = AsyncConnectionPool(dsn, min_size=1, max_size=1)

    @get("/slow")
    async def slow() -> None:
        await run(pool, "SELECT pg_sleep(30)")

    @get("/busy")
    async def busy() -> None:
        raise errors.PoolTimeout

    @get("/mine", exception_handlers={errors.PoolTimeout: lambda *_: Response("", status_code=429)})
    async def mine() -> None:
        raise errors.PoolTimeout

    options = {"pool": pool, "deadline": 1}
    app = Litestar(
        [sell_one, slow, busy, mine],
        middleware=[DefineMiddleware(PoolMiddleware, **options)] * (wiring == "listed"),
        exception_handlers={KeyError: lambda *_: Redirect("/login")},
        cors_config=CORSConfig(),
        logging_config=None,
    )
    async with (
        pool,
        on_uvicorn(PoolMiddleware(app, **options) if wiring == "wrapped" else app) as client,
    ):
        client.headers["origin"] = "http://page"
        answers = [await client.get(path) for path in ("/slow", "/busy", "/mine")]
        for path in ("1/ok", "1/ok", "2/refuse", "3/handled", "4/unhandled"):
            answers.append(await client.post(f"/sell/{path}"))
    assert [answer.status_code for answer in answers] == [504, 503, 429, 201, 500, 400, 302, 500]
    assert {answer.headers.get("access-control-allow-origin") for answer in answers} == {"*"}
    assert sold(dsn) == [1]
