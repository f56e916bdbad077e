"""Graph values in responses and URLs."""

from starlette.convertors import Convertor, register_url_convertor
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from agensgraph_pool import GraphId, to_json


class GraphResponse(JSONResponse):
    """JSON that may hold a `Vertex`, `Edge`, `Path` or `Result` at any depth."""

    def render(self, content: object) -> bytes:
        return to_json(content)


class _GraphIdConvertor(Convertor[GraphId]):
    regex = r"[0-9]+\.[0-9]+"

    def convert(self, value: str) -> GraphId:
        try:
            return GraphId(value)
        except ValueError:
            raise HTTPException(404) from None

    def to_string(self, value: GraphId) -> str:
        return str(GraphId(value))


register_url_convertor("graphid", _GraphIdConvertor())
