"""Statements: what a text does, how its parameters are sent, and the server's faults. No I/O."""

from .binding import Params, bind, check_sent
from .carets import move_caret
from .dialect import Dialect, dialect_for, fault_probes, guard_names
from .literals import check_literals
from .server_errors import explain_error, is_conflict
from .settings import UNKNOWN_SETTING, settings_named
from .statement import Command, Kind, SentStatement, Statement

__all__ = [
    "UNKNOWN_SETTING",
    "Command",
    "Dialect",
    "Kind",
    "Params",
    "SentStatement",
    "Statement",
    "bind",
    "check_literals",
    "check_sent",
    "dialect_for",
    "explain_error",
    "fault_probes",
    "guard_names",
    "is_conflict",
    "move_caret",
    "settings_named",
]
