"""Graph values from a route with no annotation."""

import json

from fastapi.encoders import ENCODERS_BY_TYPE

from agensgraph_pool import Edge, Path, Result, Vertex, to_json

# Left to itself, FastAPI would drop each property whose name begins with "_sa".
ENCODERS_BY_TYPE.update(
    dict.fromkeys((Vertex, Edge, Path, Result), lambda value: json.loads(to_json(value)))
)
