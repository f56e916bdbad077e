"""The reasons not to lend a connection again, and how each is counted and logged."""

from logging import DEBUG, INFO, WARNING
from typing import NamedTuple


class Discard(NamedTuple):
    reason: str
    level: int
    counter: str | None = None


RETIRED = Discard("it is of an older generation", INFO, "connections_retired")
DRAINED = Discard("the pool was drained", INFO)
EXPIRED = Discard("it reached max_lifetime", INFO)
LOST = Discard("it broke while idle", WARNING, "connections_lost")
SILENT = Discard("it, or one idle as long, left a ping unanswered", WARNING, "connections_lost")
BROKEN = Discard("it was closed or broke during a borrow", WARNING, "returns_bad")
INTERRUPTED = Discard("a statement was interrupted", WARNING, "connections_interrupted")
DROPPED = Discard("its handle was dropped without being returned", WARNING, "returns_bad")
RESET_FAILED = Discard("its reset failed", WARNING, "returns_bad")
READ_ONLY = Discard("its server refused a write, and a new one may reach the primary", INFO)
CHECK_FAILED = Discard("check= raised", WARNING, "connections_lost")
NOT_KEPT = Discard("the pool keeps it no longer", DEBUG)
