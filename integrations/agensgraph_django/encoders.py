"""Graph values in JSON: `JsonResponse(data, encoder=GraphJSONEncoder)`."""

import json
from typing import Any

from django.core.serializers.json import DjangoJSONEncoder

from agensgraph_pool import Edge, Path, Result, Vertex, to_json

__all__ = ["GraphJSONEncoder", "GraphValues"]


class GraphValues(json.JSONEncoder):
    """Put it first among an encoder's bases. What that encoder knows, it writes as before."""

    def default(self, o: Any) -> Any:
        if isinstance(o, Result):
            return {"records": o.records, "keys": o.keys}
        if isinstance(o, Vertex | Edge | Path):
            return json.loads(to_json(o))
        try:
            return super().default(o)
        except TypeError:
            return json.loads(to_json(o))  # Such as a range or a vector.


class GraphJSONEncoder(GraphValues, DjangoJSONEncoder):
    pass
