"""Graph values in Django REST Framework: name `GraphJSONRenderer` in DEFAULT_RENDERER_CLASSES."""

from rest_framework.renderers import JSONRenderer  # type: ignore[import-untyped]
from rest_framework.utils.encoders import JSONEncoder  # type: ignore[import-untyped]

from .encoders import GraphValues

__all__ = ["GraphJSONRenderer"]


class _Encoder(GraphValues, JSONEncoder):  # type: ignore[misc]
    pass


class GraphJSONRenderer(JSONRenderer):  # type: ignore[misc]
    encoder_class = _Encoder
