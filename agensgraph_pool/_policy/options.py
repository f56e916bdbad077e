"""The options of all four pools, declared and checked once."""

from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from itertools import count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

import msgspec
import psycopg

from .._deadline import seconds_from
from .._query import guard_names
from .._values import check_graph_name
from .conninfo import flag_from, parse_target
from .queries import QueryEvent, Tracer

if TYPE_CHECKING:
    from ..pool import AsyncConnectionPool, ConnectionPool

Hook = TypeVar("Hook")

DEFAULT_TIMEOUT = 30.0
_FOREVER = 1e9
"""Thirty years, which a thread can still wait for."""
_pool_numbers = count(1)
on_new_pool: list[Callable[["AsyncConnectionPool | ConnectionPool"], None]] = []
"""Each is called with every new pool, before it opens."""


@dataclass(eq=False, repr=False)
class Options(Generic[Hook]):
    conninfo: str | Callable[[], str | Awaitable[str]] = ""
    _: KW_ONLY
    graph: str | None = None
    min_size: int = 4
    max_size: int = 16
    kwargs: Mapping[str, Any] | Callable[[], Any] | None = None
    timeout: float | None = None
    max_waiting: int = 0
    configure: Hook | None = None
    setup: Hook | None = None
    reset: Hook | None = None
    name: str = ""
    max_lifetime: float = 3600.0
    max_idle: float = 600.0
    check_connections: bool = True
    guard_updates: bool = True
    skip_guards: Iterable[str] = ()
    require_scope: bool = True
    close_returns: bool = False
    reconnect_timeout: float = 300.0
    reconnect_failed: Callable[[Any], Any] | None = None
    num_workers: int = 3
    pooler: Literal["session", "transaction"] | None = None
    connection_class: type[Any] | None = None
    slow_query: float | None = None
    check: InitVar[Hook | None] = None
    open: InitVar[bool | None] = False

    on_query: Callable[[QueryEvent], object] | None = field(default=None, init=False)
    """Told of each statement once it has ended."""
    on_timing: Callable[[str, float], None] | None = field(default=None, init=False)
    """Told the seconds of each "create", "wait" and "use" of a connection."""
    tracer: Tracer | None = field(default=None, init=False)
    chosen_by_requests: set[str] = field(default_factory=set, init=False)
    """Which of "graph" and "settings" a thread outside any request has to give."""

    is_async: ClassVar[bool]
    keeps_connections: ClassVar[bool] = True

    def __post_init__(self, check: Hook | None, open: bool | None) -> None:
        # Stored under other names, since a pool has the methods check() and open().
        self.check_hook, self.opens = check, flag_from(open or False, "open")
        self.scope_key: Hashable = self
        self.mirrored_key: Hashable = None
        self.name = self.name or f"pool-{next(_pool_numbers)}"
        if self.graph is not None:
            check_graph_name(self.graph)
        self.set_sizes(self.min_size, self.max_size)
        self.max_waiting = _count(self.max_waiting, "max_waiting")
        self.num_workers = _count(self.num_workers, "num_workers", least=1)
        for name in ("timeout", "slow_query", "max_lifetime", "max_idle", "reconnect_timeout"):
            if name not in ("timeout", "slow_query") or getattr(self, name) is not None:
                setattr(self, name, min(seconds_from(getattr(self, name), name), _FOREVER))
        for name in ("check_connections", "guard_updates", "require_scope", "close_returns"):
            setattr(self, name, flag_from(getattr(self, name), name))
        for name in ("configure", "setup", "reset", "reconnect_failed"):
            self._check_hook(getattr(self, name), name)
        self.skip_guards = guard_names(self.skip_guards)
        self._check_hook(check, "check")
        self._check_pooler()
        self._check_connection_class()
        self._check_target()

    @property
    def wait_limit(self) -> float:
        """How long to wait or retry where no deadline says."""
        return self.timeout or DEFAULT_TIMEOUT

    def share_scopes(self, key: Hashable, mirrored: Hashable, chosen_by_requests: set[str]) -> None:
        """Scopes give pools of one `key` one tenant. It takes what it lacks from `mirrored`'s."""
        self.scope_key, self.mirrored_key = key, mirrored
        self.chosen_by_requests = chosen_by_requests

    def set_sizes(self, min_size: int, max_size: int | None) -> None:
        least = _count(min_size, "min_size")
        if not self.keeps_connections:
            self.min_size, self.max_size = 0, _count(max_size or 0, "max_size")
            return
        most = _count(least if max_size is None else max_size, "max_size", least=1)
        if least > most:
            raise ValueError(
                f"min_size ({least}) is above max_size ({most}): lower the one or raise the other"
            )
        self.min_size, self.max_size = least, most

    def _check_pooler(self) -> None:
        given: Any = self.pooler.strip().lower() if isinstance(self.pooler, str) else self.pooler
        if given not in (None, "", "session", "transaction"):
            raise ValueError(f'pooler must be "session", "transaction" or None, got {given!r}')
        self.pooler = given or None

    def _check_connection_class(self) -> None:
        base: type = psycopg.AsyncConnection if self.is_async else psycopg.Connection
        given = self.connection_class or base  # Libraries call it for a connection of their own.
        given = getattr(given, "__origin__", given)  # As in Connection[DictRow].
        if not (isinstance(given, type) and issubclass(given, base)):
            raise TypeError(
                f"connection_class must be a subclass of psycopg.{base.__name__}, got {given!r}"
            )
        for kind in given.__mro__:
            # The official driver's sets keepalives, as we do, and checks the server's version.
            is_known = kind.__module__.partition(".")[0] in ("psycopg", "agensgraph")
            if "connect" in vars(kind) and not is_known:
                raise TypeError(
                    f"connection_class {kind.__name__} has a connect() of its own, which the pool "
                    "would not call. Give a token or sslmode through kwargs=, which may be a "
                    "function, and set a new connection up in configure="
                )
        self.connection_class = given

    def _check_hook(self, hook: object, name: str) -> None:
        if hook is None:
            return
        self.check_function(hook, f"{name}=")
        if self.is_async and not _is_coroutine_function(hook):
            raise TypeError(f"{name}= of an async pool is awaited: define it with `async def`")

    def _check_target(self) -> None:
        for name in ("conninfo", "kwargs"):
            if callable(value := getattr(self, name)):
                self.check_function(value, f"{name}=")
        parse_target(
            "" if callable(self.conninfo) else self.conninfo,
            None if callable(self.kwargs) else self.kwargs,
        )

    def check_function(self, function: object, name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        if isgeneratorfunction(function) or isasyncgenfunction(function):
            raise TypeError(f"{name} yields, so calling it would run none of it: return instead")
        if not self.is_async and _is_coroutine_function(function):
            raise TypeError(
                f"{name} is a coroutine function, which a sync pool cannot await: "
                "define it with plain `def`, or use an async pool"
            )


Options.__init__.__qualname__ = "ConnectionPool"  # What an unknown option's TypeError names.


def forward_options(pool_class: type) -> None:
    """Make each option an attribute of the pool, stored in its `options` alone."""

    def forward(name: str) -> property:
        return property(
            attrgetter(f"options.{name}"), lambda pool, value: setattr(pool.options, name, value)
        )

    for option in fields(Options):
        setattr(pool_class, option.name, forward(option.name))


def _is_coroutine_function(function: object) -> bool:
    return iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)


def _count(value: object, name: str, least: int = 0) -> int:
    try:
        number = msgspec.convert(value, int, strict=False)
    except msgspec.ValidationError:
        raise ValueError(f"{name} must be a whole number, got {value!r}") from None
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number
