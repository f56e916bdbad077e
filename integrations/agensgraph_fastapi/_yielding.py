"""Dependencies that yield. FastAPI exits them after the response, which is too late for a commit.

Only a dependency's own code knows whether it commits. So when the route has returned and some work
is uncommitted, the dependencies that hold it exit first. The work stays usable for a stream or a
background task, and is finished where they would have exited.
"""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

from agensgraph_pool.errors import TransactionAborted
from agensgraph_pool.request import RequestTransaction, Stage
from agensgraph_pool.scope import Phase, Work, current_scope, make_current
from agensgraph_starlette._location import REQUEST_KEY, Location
from agensgraph_starlette._sources import in_thread

_KEY = "agensgraph_pool.dependencies"
_SWALLOWED = (
    "nothing was committed: a dependency swallowed the error of its commit. Let it propagate"
)
_AFTER_RESPONSE, _AFTER_ROUTE = "fastapi_inner_astack", "fastapi_function_astack"


class _Entered(NamedTuple):
    stack: AsyncExitStack
    arguments: list[object]
    value: object


async def enter_dependency(
    solve: Callable[..., Awaitable[Any]], *, stack: AsyncExitStack, **options: Any
) -> Any:
    """Stands in for FastAPI's `solve`, which enters one such dependency on `stack`."""
    outer = current_scope()
    location = outer and outer.request and outer.request.name
    asgi = location.asgi if isinstance(location, Location) else {}
    if REQUEST_KEY not in asgi or stack not in (asgi.get(_AFTER_RESPONSE), asgi.get(_AFTER_ROUTE)):
        return await solve(stack=stack, **options)
    transaction: RequestTransaction = asgi[REQUEST_KEY].transaction
    if _KEY not in asgi or asgi[_KEY].stack is not asgi[_AFTER_RESPONSE]:
        asgi[_KEY] = _Dependencies(transaction, asgi[_AFTER_RESPONSE])
        asgi[_AFTER_ROUTE].push_async_exit(asgi[_KEY].after_route)
    transaction.scope.is_in_dependency = True
    try:
        value = await solve(stack=(own := AsyncExitStack()), **options)
    finally:
        transaction.scope.is_in_dependency = False
    stack.push_async_exit(own)
    if stack is asgi[_AFTER_RESPONSE]:
        asgi[_KEY].entered.append(_Entered(own, [*options["sub_values"].values()], value))
    if scope := current_scope():
        transaction.enclose_route(scope)
    return value


class _Dependencies:
    """Those of one route that would exit after its response."""

    def __init__(self, transaction: RequestTransaction, stack: AsyncExitStack) -> None:
        self._transaction, self.stack = transaction, stack
        self.entered: list[_Entered] = []

    async def after_route(self, error_type: type[BaseException] | None, *_: object) -> None:
        transaction = self._transaction
        if error_type or not transaction.is_open:
            return
        if pending := transaction.pending_work():
            await self._exit_early(pending)
        if (scope := transaction.route_scope) and scope.phase is Phase.ENDED:
            # Its dependency has exited, but streams and background tasks still need the tenant.
            self.stack.callback(make_current, current_scope())
            scope.activate()

    async def _exit_early(self, pending: list[Work]) -> None:
        transaction = self._transaction
        if transaction.stage is Stage.ROLLBACK_ONLY:
            for work in pending:
                await _call(work, work.rollback)
            pending = transaction.pending_work()
        try:
            for work in pending:
                await _call(work, work.hold)
                self.stack.push_async_exit(partial(_finish, work))
            await _exit(self._holding(pending))
            if any(work.is_pending() for work in pending):  # Held in a repository, perhaps.
                await _exit(self.entered)
            if any(work.has_failed() for work in pending):
                raise TransactionAborted(_SWALLOWED)
        except Exception as error:
            transaction.note_failure(error)
            raise

    def _holding(self, pending: list[Work]) -> list[_Entered]:
        """The others, such as one with an open file, stay as they are for the response."""
        found: list[_Entered] = []
        for each in self.entered:
            holds = any(
                work.is_same(it) for work in pending for it in (each.value, *each.arguments)
            )
            if holds or any(other.value is it for other in found for it in each.arguments):
                found.append(each)
        return found


async def _exit(dependencies: list[_Entered]) -> None:
    """The last first. One that fails raises in those before it, as under FastAPI."""
    async with AsyncExitStack() as stack:
        for each in dependencies:
            stack.push_async_exit(each.stack)


async def _finish(work: Work, error_type: type[BaseException] | None, *_: object) -> None:
    await _call(work, partial(work.finish, error_type is None))


async def _call(work: Work, method: Callable[[], Any]) -> None:
    await (method() if work.is_async else in_thread(method))
