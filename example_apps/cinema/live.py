"""Seats that update live: triggers notify a channel, and every open page hears of it."""

from collections.abc import AsyncIterator

from agensgraph_pool import AsyncConnectionPool

CHANNEL = "cinema_seats"


async def seat_events(pool: AsyncConnectionPool) -> AsyncIterator[str]:
    """Server-sent events that each mean "fetch /screenings again". Pages share a connection."""
    async with pool.listen(CHANNEL) as feed:
        yield "data: listening\n\n"  # A seat may have been sold since the page last looked.
        async for notification in feed:
            yield "data: missed\n\n" if notification.missed else "data: changed\n\n"
