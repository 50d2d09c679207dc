"""The shard's handle on the learner's process, which gives way whenever the shard has work."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection

from tgi_eagle.learn import worker

QUIET_SECONDS = 1.0  # a client's next request usually comes sooner


class LearnerProcess:
    """On a CPU it is stopped while the shard is busy. On a GPU it is told, and slows down."""

    def __init__(self, is_gpu: bool) -> None:
        self.ending = ""  # how the last process ended
        self._is_gpu = is_gpu
        self._changed = threading.Condition()  # guards all below
        self._process: subprocess.Popen[bytes] | None = None
        self._gives_way = False
        self._idle_since: float | None = 0.0  # None while the shard is busy
        self._is_closed = False
        threading.Thread(target=self._resume_when_quiet, name="learner pacing", daemon=True).start()

    @property
    def pid(self) -> int | None:
        process = self._process
        return None if process is None else process.pid

    @property
    def is_paused(self) -> bool:
        return self._gives_way and not self._is_gpu

    def on_activity(self, is_busy: bool) -> None:
        with self._changed:
            self._idle_since = None if is_busy else time.monotonic()
            if is_busy and not self._gives_way:
                self._give_way(True)
            self._changed.notify()

    @contextmanager
    def running(self) -> Iterator[Connection]:
        """Linux ends the process with the thread that enters this, even if both are stopped."""
        ours, theirs = socket.socketpair()
        with Connection(ours.detach()) as connection:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", worker.__name__, str(theirs.fileno())],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    bufsize=0,
                    pass_fds=[theirs.fileno()],
                    # Out of Ctrl-C's reach. A session of its own would undo its low priority,
                    # since Linux shares the processor equally among sessions.
                    process_group=0,
                )
            with process:
                try:
                    connection.recv_bytes()  # it has bound its life to ours
                    self._adopt(process)
                    yield connection
                finally:
                    self._adopt(None)
                    process.kill()
            code = process.returncode
            self.ending = f"status {code}" if code >= 0 else str(signal.strsignal(-code))

    def kill(self) -> None:
        with self._changed:
            if self._process is not None:
                self._process.kill()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self.kill()
            self._changed.notify()

    def _adopt(self, process: subprocess.Popen[bytes] | None) -> None:
        with self._changed:
            self._process = process
            if self._is_closed:
                self.kill()
            elif self._gives_way:
                self._give_way(True)

    def _give_way(self, gives_way: bool) -> None:
        self._gives_way = gives_way
        if (process := self._process) is None:
            return
        assert process.stdin is not None
        with suppress(OSError):  # it has died, which its supervisor is about to see
            if self._is_gpu:
                os.set_blocking(process.stdin.fileno(), False)  # the engine must never wait
                process.stdin.write(worker.BUSY if gives_way else worker.IDLE)
            else:
                process.send_signal(signal.SIGSTOP if gives_way else signal.SIGCONT)

    def _resume_when_quiet(self) -> None:
        with self._changed:
            while not self._is_closed:
                if not self._gives_way or self._idle_since is None:
                    self._changed.wait()
                elif (left := self._idle_since + QUIET_SECONDS - time.monotonic()) > 0:
                    self._changed.wait(left)
                else:
                    self._give_way(False)
