"""Graph values from a route with no annotation."""

import json
import sys

from fastapi.encoders import ENCODERS_BY_TYPE

from agensgraph_pool import Edge, Path, Result, Vertex, to_json

# Left to itself, FastAPI would drop each property whose name begins with "_sa".
ENCODERS_BY_TYPE.update(
    dict.fromkeys((Vertex, Edge, Path, Result), lambda value: json.loads(to_json(value)))
)

_DRIVER_TYPES = ("GraphId", "Vertex", "Edge", "Path", "Vector", "SparseVector")


def register_driver_types() -> None:
    """Those of the official driver, if the app has imported it for `connection_class=`."""
    driver = sys.modules.get("agensgraph")
    if encode := getattr(driver, "to_json", None):
        kinds = [getattr(driver, name) for name in _DRIVER_TYPES]
        ENCODERS_BY_TYPE.update(dict.fromkeys(kinds, lambda value: json.loads(encode(value))))


register_driver_types()
