"""Speaking the lifespan protocol around an app that may or may not speak it."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agensgraph_pool import http

logger = logging.getLogger("agensgraph_pool")


async def run_lifespan(
    pools: AbstractAsyncContextManager[None],
    drain: Callable[[], Awaitable[None]],
    app: ASGIApp,
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    """Enter `pools` before the app starts up, and leave it after the app has shut down."""
    startup = [await receive()]
    said: list[str] = []
    stack = AsyncExitStack()

    async def replay() -> Message:
        if startup:
            return startup.pop()
        shutdown = await receive()
        await drain()
        return shutdown

    async def relay(message: Message) -> None:
        if not message["type"].startswith("lifespan."):
            raise RuntimeError(f"{message['type']} is no answer to a lifespan event")
        said.append(message["type"])
        if message["type"] != "lifespan.startup.complete":
            await stack.aclose()  # The server may exit as soon as it hears this.
        await send(message)

    async with stack:
        try:
            await stack.enter_async_context(pools)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            await send({"type": "lifespan.startup.failed", "message": reason})
            raise
        try:
            await app(scope, replay, relay)
        except Exception as error:
            if said:
                raise
            # By the ASGI specification, this is how an app says that it has no lifespan.
            logger.debug("the app takes no part in the lifespan: %s", http.describe(error))
        if not said:
            await relay({"type": "lifespan.startup.complete"})
            startup.clear()
            await replay()
            await relay({"type": "lifespan.shutdown.complete"})
