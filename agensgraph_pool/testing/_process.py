"""A server process and its directory, neither of which outlives the process that made them."""

import atexit
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

HOST = "127.0.0.1"
TIMEOUT = 60.0
_PORTS = range(12000, 32000)

# Reads the id of the running process, or an empty line for none. Its input ends however we do,
# SIGKILL included. The wait is bounded because a container's init may never reap the process.
_JANITOR = """
while read -r line; do pid=$line; done
if [ -n "$pid" ] && kill -s "$2" "$pid"; then
    tries=0
    while kill -0 "$pid" && [ $((tries += 1)) -le 60 ]; do sleep 0.05; done
fi
rm -rf -- "$1"
"""


class ServerError(RuntimeError):
    """A throwaway server is not installed, or could not do what was asked."""


class Process:
    """Runs one program at a time in a temporary directory, as `nobody` if we are root."""

    def __init__(self, quit_signal: signal.Signals) -> None:
        self._quit_signal = quit_signal
        self._owner = "nobody" if os.geteuid() == 0 else None
        self._child: subprocess.Popen[bytes] | None = None
        self.directory = Path(tempfile.mkdtemp(prefix="agensgraph-pool-"))
        self._janitor = subprocess.Popen(
            ["sh", "-c", _JANITOR, "janitor", self.directory, quit_signal.name.removeprefix("SIG")],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        _open.add(self)
        self._hand_over(self.directory)
        self._log = self.write("log", "")

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text, encoding="utf-8")
        self._hand_over(path)
        return path

    def run(self, *command: str | Path) -> None:
        child = self._spawn(command)
        if child.wait() != 0:
            raise self._failure(f"{command[0]} failed")
        self._tell_janitor("")

    def start(self, *command: str | Path, ready: Callable[[], bool]) -> None:
        self._spawn(command)
        self.wait_until(ready, f"{command[0]} did not start")

    def wait_until(self, ready: Callable[[], bool], failure: str) -> None:
        give_up = time.monotonic() + TIMEOUT
        while not ready():
            if not self.running or time.monotonic() > give_up:
                raise self._failure(failure)
            time.sleep(0.01)

    def stop(self, stop_signal: signal.Signals) -> None:
        if self._child is not None:
            self._child.send_signal(stop_signal)
            self._child.wait(TIMEOUT)
            self._child = None
            self._tell_janitor("")

    def close(self) -> None:
        if self in _open:
            self.stop(self._quit_signal)
            self.let_go()
            self._janitor.wait()

    def let_go(self) -> None:
        """The janitor cleans up once every process that shares its input has let go."""
        assert self._janitor.stdin
        self._janitor.stdin.close()
        _open.discard(self)

    def _spawn(self, command: tuple[str | Path, ...]) -> subprocess.Popen[bytes]:
        # PGPORT, PGDATA and their kin describe the user's real database.
        env = {key: value for key, value in os.environ.items() if not key.startswith(("PG", "AG"))}
        with self._log.open("ab") as log:
            try:
                self._child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=self.directory,
                    env=env,
                    user=self._owner,
                    group=self._group,
                    extra_groups=[] if self._owner else None,
                    # Ctrl-C must reach the application first, while its database is still up.
                    start_new_session=True,
                )
            except OSError as error:
                raise ServerError(
                    f"cannot run {command[0]} as {self._owner or 'this user'}: {error.strerror}. "
                    f"That user must be able to reach the program and {self.directory}"
                ) from error
        self._tell_janitor(str(self._child.pid))
        return self._child

    @property
    def _group(self) -> int | None:
        import pwd  # pytest loads this package on Windows too, which has no such module.

        return pwd.getpwnam(self._owner).pw_gid if self._owner else None

    def _hand_over(self, path: Path) -> None:
        if self._owner:
            shutil.chown(path, self._owner)

    def _tell_janitor(self, pid: str) -> None:
        assert self._janitor.stdin
        self._janitor.stdin.write(f"{pid}\n".encode())

    def _failure(self, what: str) -> ServerError:
        self.stop(self._quit_signal)
        return ServerError(f"{what}. Its log ends:\n" + "\n".join(self.log.splitlines()[-10:]))


def reserve_port(owner: object) -> int:
    """A TCP port that stays free while its server is down, for as long as `owner` exists.

    No client takes a port below the ephemeral range. No other throwaway server takes it, in any
    process, because each first claims the UDP port of the same number.
    """
    for port in random.SystemRandom().sample(_PORTS, 100):
        with suppress(OSError), socket.socket() as probe, ExitStack() as stack:
            claim = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            claim.bind((HOST, port))
            probe.bind((HOST, port))
            weakref.finalize(owner, stack.pop_all().close)
            return port
    raise ServerError(f"found no free port on {HOST}")


def _close_all() -> None:
    for process in list(_open):
        process.close()


def _leave_all_to_parent() -> None:
    for process in list(_open):
        process.let_go()


_open: set[Process] = set()
atexit.register(_close_all)
if os.name == "posix":
    os.register_at_fork(after_in_child=_leave_all_to_parent)
