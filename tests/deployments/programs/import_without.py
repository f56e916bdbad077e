"""Imports a module once another, or a name of psycopg's, is gone. Prints the error."""

import importlib
import sys
from functools import reduce

import psycopg

module, *missing = sys.argv[1:]
for name in missing:
    if name.startswith("psycopg."):
        *path, attribute = name.split(".")[1:]
        delattr(reduce(getattr, path, psycopg), attribute)
    else:
        sys.modules[name] = None
try:
    importlib.import_module(module)
except ImportError as error:
    print(error)
