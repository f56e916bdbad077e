"""Imports the backend as if Django or asgiref had dropped the named method."""

import sys
from importlib import import_module

from asgiref.sync import SyncToAsync
from django.core.handlers.base import BaseHandler

if __name__ == "__main__":
    name = sys.argv[1]
    delattr(BaseHandler if hasattr(BaseHandler, name) else SyncToAsync, name)
    import_module("agensgraph_django.base")
