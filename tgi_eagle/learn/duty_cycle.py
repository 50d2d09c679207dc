"""How the learner shares a GPU with a busy shard."""

import threading
import time

DUTY = 0.04  # the share of the time that it works

_LONGEST_REST_SECONDS = 60.0  # longer work was mostly the host's, such as compiling a kernel


class DutyCycle:
    def __init__(self) -> None:
        self.is_idle = threading.Event()  # the shard. On a CPU it is, whenever the learner runs
        self.is_idle.set()
        self._working_since = time.monotonic()

    def rest(self) -> None:
        """In proportion to the work since the last rest, or until the shard is idle."""
        worked = time.monotonic() - self._working_since
        self.is_idle.wait(min(worked * (1 / DUTY - 1), _LONGEST_REST_SECONDS))
        self.restart()

    def restart(self) -> None:
        """The time until now was not work on the GPU."""
        self._working_since = time.monotonic()
