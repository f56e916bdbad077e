"""What `../../test_json.py` runs inside the project."""

import datetime
import json

import pytest
from django.db import connection
from django.http import JsonResponse
from django.test import RequestFactory
from django.utils.translation import gettext_lazy
from rest_framework.decorators import api_view
from rest_framework.response import Response

from agensgraph_django.encoders import GraphJSONEncoder
from agensgraph_pool import to_json


def test_json_response_and_rest_framework_render_graph_values():
    graph = connection.execute_query("MATCH p = (a)-[e]->() RETURN a, e, p, id(a)")
    span = connection.execute_query("SELECT int4range(1, 3)").records
    data = {"graph": graph, "span": span, "on": datetime.date(2024, 1, 2)}
    expected = json.loads(to_json(data)) | {"word": "hall"}
    assert expected["graph"]["records"][0][0]["properties"] == {"name": "C:\\new 100%"}
    data["word"] = gettext_lazy("hall")

    assert json.loads(JsonResponse(data, encoder=GraphJSONEncoder).content) == expected
    view = api_view()(lambda request: Response(data))
    assert json.loads(view(RequestFactory().get("/")).render().content) == expected
    with pytest.raises(TypeError, match="object"):
        JsonResponse({"a": object()}, encoder=GraphJSONEncoder)
