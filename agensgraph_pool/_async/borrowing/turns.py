"""One operation at a time on a handle, which tasks or threads may share."""

import psycopg

from ..._runtime import Expired
from ..._runtime import tasks as runtime
from ...errors import DeadlineExceeded

Blocks = tuple[runtime.Block | None, runtime.Block]


class AsyncTurns(runtime.Mutex):
    block: runtime.Block | None = None
    """The innermost open transaction or pipeline block. Other tasks wait, or it might undo them."""

    def excludes_caller(self) -> bool:
        return self.block is not None and self.block.excludes_caller()

    async def wait(self, expires_at: float, past_blocks: bool = False) -> None:
        if self.held_by_caller():
            raise psycopg.ProgrammingError(
                "this thread has not finished a cursor's stream() or copy(), or notifies(), on "
                "this connection, or was interrupted in a statement: finish it, or borrow anew"
            )
        try:
            while True:
                await self.acquire(expires_at)
                if past_blocks or (block := self.block) is None or not block.excludes_caller():
                    return
                self.release()
                await block.wait_for_end(expires_at)
        except Expired:
            raise DeadlineExceeded(
                "the deadline passed while another task, stream or COPY was using the connection"
            ) from None

    def open_block(self) -> Blocks:
        outer, self.block = self.block, runtime.Block()
        return outer, self.block

    def close_block(self, blocks: Blocks) -> None:
        self.block, inner = blocks
        inner.close()
