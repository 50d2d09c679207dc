"""How the learner shares a GPU with a busy shard."""

import threading
import time

DUTY = 0.04  # the share of the time that it works


class DutyCycle:
    def __init__(self) -> None:
        self.is_idle = threading.Event()  # the shard. On a CPU it is, whenever the learner runs
        self.is_idle.set()
        self._working_since = time.monotonic()

    def rest(self) -> None:
        """In proportion to the work since the last rest, or until the shard is idle."""
        self.is_idle.wait((time.monotonic() - self._working_since) * (1 / DUTY - 1))
        self.restart()

    def restart(self) -> None:
        """The time until now was not work on the GPU."""
        self._working_since = time.monotonic()
