"""Graph values in responses and URLs."""

import json
from functools import partial
from typing import Any

import flask
from flask.json.provider import DefaultJSONProvider
from werkzeug.routing import BaseConverter, ValidationError

from agensgraph_pool import GraphId, to_json


def install(app: flask.Flask) -> None:
    app.url_map.converters["graphid"] = _GraphIdConverter
    if isinstance(app.json, DefaultJSONProvider):
        app.json.default = partial(_encode, app.json.default)


def _encode(apps_own: Any, value: object) -> object:
    try:
        return apps_own(value)
    except TypeError:
        return json.loads(to_json(value))


class _GraphIdConverter(BaseConverter):
    def to_python(self, value: str) -> GraphId:
        try:
            return GraphId(value)
        except ValueError:
            raise ValidationError from None
