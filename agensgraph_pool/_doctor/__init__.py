"""What the command line checks: a plan of pools against a server's limits, and the guards."""

from ._guards import WRONG, try_guards
from ._inspect import inspect
from ._model import DoctorError, Plan, Service
from ._report import diagnose
from ._text import render, render_guards

__all__ = [
    "WRONG",
    "DoctorError",
    "Plan",
    "Service",
    "diagnose",
    "inspect",
    "render",
    "render_guards",
    "try_guards",
]
