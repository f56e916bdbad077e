"""Everything of asgiref that we use and that it does not document, checked at import."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import wraps
from typing import Any

from asgiref.local import Local
from asgiref.sync import SyncToAsync


def around_sync_to_async(block: Callable[[], AbstractContextManager[object]]) -> None:
    """Run each `sync_to_async` call inside `block()`, in the thread that it runs in."""
    original = SyncToAsync.thread_handler

    @wraps(original)
    def thread_handler(*args: Any, **kwargs: Any) -> Any:
        with block():
            return original(*args, **kwargs)  # type: ignore[no-untyped-call]

    SyncToAsync.thread_handler = thread_handler  # type: ignore[method-assign]


def runs_for_a_task() -> bool:
    """Whether this thread runs sync code on behalf of an event loop."""
    loop = getattr(SyncToAsync.threadlocal, "main_event_loop", None)
    return loop is not None and loop.is_running()


def predates_gevent(local: Local) -> bool:
    """Whether `local` was made before gevent's patch, so that all greenlets share its values."""
    return not isinstance(vars(local)["_storage"], threading.local)


if not (
    hasattr(SyncToAsync, "thread_handler")
    and hasattr(SyncToAsync, "threadlocal")
    and "_storage" in vars(Local(thread_critical=True))
):
    raise ImportError("agensgraph_django does not support this version of asgiref: upgrade it")
