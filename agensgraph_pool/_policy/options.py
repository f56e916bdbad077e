"""The options of all four pools, declared and checked once."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction
from itertools import count
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from .._deadline import seconds_from
from .._values import check_graph_name
from .conninfo import flag_from, parse_target

Hook = TypeVar("Hook")

DEFAULT_TIMEOUT = 30.0
_FOREVER = 1e9
"""Thirty years, which a thread can still wait for."""
_pool_numbers = count(1)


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
    close_returns: bool = False
    reconnect_timeout: float = 300.0
    reconnect_failed: Callable[[Any], Any] | None = None
    num_workers: int = 3

    _awaits: ClassVar[bool]
    _keeps_connections: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.name = self.name or f"pool-{next(_pool_numbers)}"
        if self.graph is not None:
            check_graph_name(self.graph)
        self._set_sizes(self.min_size, self.max_size)
        self.max_waiting = _count(self.max_waiting, "max_waiting")
        self.num_workers = _count(self.num_workers, "num_workers", least=1)
        for name in ("timeout", "max_lifetime", "max_idle", "reconnect_timeout"):
            if name != "timeout" or self.timeout is not None:
                setattr(self, name, min(seconds_from(getattr(self, name), name), _FOREVER))
        for name in ("check_connections", "guard_updates", "close_returns"):
            setattr(self, name, flag_from(getattr(self, name), name))
        for name in ("configure", "setup", "reset", "reconnect_failed"):
            self._check_hook(name)
        self._check_target()

    def _set_sizes(self, min_size: int, max_size: int | None) -> None:
        least = _count(min_size, "min_size")
        if not self._keeps_connections:
            self.min_size, self.max_size = 0, _count(max_size or 0, "max_size")
            return
        most = _count(least if max_size is None else max_size, "max_size", least=1)
        if least > most:
            raise ValueError(
                f"min_size ({least}) is above max_size ({most}): lower the one or raise the other"
            )
        self.min_size, self.max_size = least, most

    def _check_hook(self, name: str) -> None:
        if (hook := getattr(self, name)) is None:
            return
        self._check_function(hook, f"{name}=")
        if self._awaits and not _is_coroutine_function(hook):
            raise TypeError(f"{name}= of an awaiting pool is awaited: define it with `async def`")

    def _check_target(self) -> None:
        for name in ("conninfo", "kwargs"):
            if callable(value := getattr(self, name)):
                self._check_function(value, f"{name}=")
        parse_target(
            "" if callable(self.conninfo) else self.conninfo,
            None if callable(self.kwargs) else self.kwargs,
        )

    def _check_function(self, function: object, name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, got {type(function).__name__}")
        if isgeneratorfunction(function) or isasyncgenfunction(function):
            raise TypeError(f"{name} yields, so calling it would run none of it: return instead")
        if not self._awaits and _is_coroutine_function(function):
            raise TypeError(
                f"{name} is a coroutine function, which a blocking pool cannot await: "
                "define it with plain `def`, or use an awaiting pool"
            )


Options.__init__.__qualname__ = "ConnectionPool"  # What an unknown option's TypeError names.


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
