"""How far a server connection can be trusted."""

from enum import IntEnum


class Health(IntEnum):
    """Health only worsens, except that an answered ping clears SUSPECT."""

    SOUND = 0
    SUSPECT = 1
    """The server must be heard from before the next statement."""
    READ_ONLY = 2
    """The server refused a write. The borrow may go on, and the connection is closed after it."""
    FAILED = 3
    INTERRUPTED = 4
    """An exchange was cut short, so a statement may still be running."""
