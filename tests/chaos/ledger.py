"""What the borrowers were told, and whether the database agrees with it."""

import os
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from itertools import count
from threading import Lock
from time import monotonic

import django.db
import sqlalchemy.exc

from agensgraph_pool import errors, http

# Wide, for a busy machine. The longest silences outlast a budget by more, so a hang still shows.
ALLOWED_LATENESS = float(os.environ.get("CHAOS_ALLOWED_LATENESS", 1))


class Fault(Enum):
    LOST = "lost writes"
    DOUBLED = "doubled writes"
    UNWANTED = "failed writes stored"
    TORN = "writes stored in part"
    MISCOUNTED = "wrong counters"
    FOREIGN = "foreign rows"
    LEAKED = "leaked sessions"
    LATE = "overrun deadlines"
    UNDOCUMENTED = "undocumented errors"
    SLOT = "missing or extra slots"
    STARVED = "work that never succeeded"


class Outcome(Enum):
    ACKNOWLEDGED = "acknowledged"
    FAILED = "failed"
    UNKNOWN = "unknown"


@dataclass
class Write:
    """One transaction: an entry for each key, and one increment of `counter` if it has one."""

    tenant: int
    keys: list[int]
    counter: int | None
    author: str
    outcome: Outcome = Outcome.UNKNOWN
    reason: str = ""

    @contextmanager
    def recording(self, commits):
        """Record how the block ends. With `commits` false, it ends without committing."""
        try:
            yield self.keys
        except BaseException as error:
            cancelled = not isinstance(error, Exception)
            unknown = commits and (cancelled or isinstance(_unwrapped(error), errors.CommitUnknown))
            self.tell(Outcome.UNKNOWN if unknown else Outcome.FAILED, http.describe(error))
            raise
        self.tell(Outcome.ACKNOWLEDGED if commits else Outcome.FAILED)

    def tell(self, outcome, reason=""):
        self.outcome, self.reason = outcome, f"{self.reason} {reason}".strip()

    def __str__(self):
        told = f"{self.outcome.value} {self.reason}".strip()
        return f"keys {self.keys} of tenant {self.tenant}, by {self.author}: {told}"


@dataclass
class Stored:
    """What one tenant's graph holds: (key, owner) entries, and the counters' values."""

    entries: list[tuple[int, int]] = field(default_factory=list)
    counters: dict[int, int] = field(default_factory=dict)


class Ledger:
    def __init__(self):
        self.writes = []
        self.violations = []
        self.endings = Counter()
        self.worst_lateness = 0.0
        self._keys = count(1)
        self._lock = Lock()

    def violate(self, fault, detail):
        self.violations.append((fault, detail))

    def begin(self, tenant, author, entries=1, counter=None):
        with self._lock:
            write = Write(tenant, [next(self._keys) for _ in range(entries)], counter, author)
            self.writes.append(write)
        return write

    def writing(self, tenant, author, entries=1, counter=None, *, commits=True):
        return self.begin(tenant, author, entries, counter).recording(commits)

    def answered(self, status, in_transaction, on_their_own=()):
        """A status speaks for the request's transaction. A 503 says that nothing at all is stored.

        The applications give 303 only by raising. A 500 or a 504 promises nothing.
        """
        outcome = {200: Outcome.ACKNOWLEDGED, 303: Outcome.FAILED, 503: Outcome.FAILED}
        for write in [*in_transaction, *(on_their_own if status == 503 else ())]:
            write.tell(outcome.get(status, Outcome.UNKNOWN), f"HTTP {status}")

    def saw(self, tenant, owners, author):
        if foreign := set(owners) - {tenant}:
            self.violate(Fault.FOREIGN, f"tenant {tenant} saw rows of {foreign}, in {author}")

    def check_time(self, author, deadline, error=None):
        lateness = monotonic() - deadline.expires_at
        with self._lock:
            self.worst_lateness = max(self.worst_lateness, lateness)
        if lateness > ALLOWED_LATENESS:
            self.violate(Fault.LATE, f"{author} was {lateness:.2f} s late, with {error!r}")

    def ended(self, author, deadline, error=None, setback=None):
        """`setback` names a failure that was no exception, such as an HTTP status."""
        with self._lock:
            self.endings[type(error).__name__ if error else setback or "success"] += 1
        self.check_time(author, deadline, error or setback)
        if isinstance(error, Exception) and not _is_documented(error):
            trace = "".join(traceback.format_exception(error, limit=-4))
            self.violate(Fault.UNDOCUMENTED, f"{author}: {error!r}\n{trace}")

    def audit(self, stored):
        """Compare every write with `stored`, which maps each tenant to what its graph holds."""
        for tenant, held in stored.items():
            writes = [write for write in self.writes if write.tenant == tenant]
            copies = Counter(key for key, _ in held.entries)
            self.saw(tenant, [owner for _, owner in held.entries], "its stored entries")
            if strays := copies.keys() - {key for write in writes for key in write.keys}:
                self.violate(Fault.FOREIGN, f"tenant {tenant} holds keys {strays}, not its own")
            for write in writes:
                if fault := _fault_of(write, [copies[key] for key in write.keys]):
                    self.violate(fault, str(write))
            self._audit_counters(tenant, writes, copies, held.counters)

    def _audit_counters(self, tenant, writes, copies, counters):
        certain, possible = defaultdict(int), defaultdict(int)
        for write in writes:
            if write.keys:  # Its entry tells whether it committed, even if its author never knew.
                certain[write.counter] += write.keys[0] in copies
            else:
                certain[write.counter] += write.outcome is Outcome.ACKNOWLEDGED
                possible[write.counter] += write.outcome is Outcome.UNKNOWN
        for counter, value in counters.items():
            least, most = certain[counter], certain[counter] + possible[counter]
            if not least <= value <= most:
                detail = f"counter {counter} of tenant {tenant} is {value}, not {least} to {most}"
                self.violate(Fault.MISCOUNTED, detail)


def _unwrapped(error):
    is_wrapper = isinstance(error, django.db.Error | sqlalchemy.exc.DBAPIError)
    return (error.__cause__ or error) if is_wrapper else error


def _is_documented(error):
    """The errors that a service is told to expect are those that have an HTTP answer."""
    if isinstance(error, ExceptionGroup):  # Older releases of Starlette raise a stream's so.
        return all(map(_is_documented, error.exceptions))
    return http.answer_for(_unwrapped(error), may_have_committed=False) is not None


def _fault_of(write, copies):
    if any(number > 1 for number in copies):
        return Fault.DOUBLED
    if write.outcome is Outcome.ACKNOWLEDGED and not all(copies):
        return Fault.LOST
    if write.outcome is Outcome.FAILED and any(copies):
        return Fault.UNWANTED
    return Fault.TORN if any(copies) and not all(copies) else None
