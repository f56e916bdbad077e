"""What a throwaway database and a throwaway PgBouncer have in common."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

from ._process import HOST, Process, reserve_port


class Throwaway(ABC):
    """A server that keeps its port over restarts, and has no process or files until it starts."""

    host = HOST

    def __init__(self, settings: Mapping[str, object] | None, quit_signal: signal.Signals) -> None:
        self.settings = dict(settings or {})
        self.port = reserve_port(self)
        self._quit_signal = quit_signal
        self._process: Process | None = None

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    @property
    def log(self) -> str:
        return self._process.log if self._process else ""

    def start(self) -> None:
        """Return once it accepts connections."""
        if not self.running:
            self._launch(self._workspace())

    def close(self) -> None:
        """Stop it and delete its files."""
        if self._process:
            self._process.close()
            self._process = None

    @abstractmethod
    def _launch(self, process: Process) -> None: ...

    def _workspace(self) -> Process:
        if self._process is None:
            self._process = Process(self._quit_signal)
        return self._process
