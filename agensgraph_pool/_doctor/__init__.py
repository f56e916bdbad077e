"""Checks a plan of pools against a server's limits, and only reads."""

from ._inspect import inspect
from ._model import DoctorError, Plan, Service
from ._report import diagnose
from ._text import render

__all__ = ["DoctorError", "Plan", "Service", "diagnose", "inspect", "render"]
