"""Runs each part in a process of its own, within a time limit, and goes on after a failure."""

import os
import resource
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from tempfile import TemporaryFile

from tgi_eagle.bench.gpu_check.report import CHECKOUT, Result, is_secret

_PART_SHARE = 0.4  # of the whole time limit, so that a part that hangs leaves time for others
_POLL_SECONDS = 0.05
_LAST_WORD_SECONDS = 5
_MOST_AT_ONCE = 8


@dataclass(frozen=True)
class Part:
    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    good_statuses: tuple[int, ...] = (0,)
    shares_gpu: bool = False  # it may run beside others that do
    is_needed: bool = False  # if it fails, no later part can pass


def run_parts(parts: Sequence[Part], seconds: float) -> Iterator[Result]:
    """Yields each result as its part ends. What is left when the time is up gets none."""
    end, waiting = time.monotonic() + seconds, deque(parts)
    most = max(1, min(_MOST_AT_ONCE, (os.cpu_count() or 1) // 2))
    running: list[_Process] = []
    try:
        while running or (waiting and time.monotonic() < end):
            if waiting and len(running) < most and (left := end - time.monotonic()) > 0:
                together = [waiting[0], *(process.part for process in running)]
                if not running or all(part.shares_gpu for part in together):
                    running.append(_Process(waiting.popleft(), min(left, _PART_SHARE * seconds)))
                    continue
            time.sleep(_POLL_SECONDS)
            for process in [each for each in running if each.is_over]:
                result = process.finish()
                running.remove(process)
                if process.part.is_needed and result.failure:
                    waiting.clear()
                yield result
    finally:
        for process in running:
            process.kill()


class _Process:
    def __init__(self, part: Part, limit: float) -> None:
        self.part, self._limit, self._started = part, limit, time.monotonic()
        self._output = TemporaryFile()  # noqa: SIM115  # `finish` closes it
        self._popen = subprocess.Popen(
            part.command,
            cwd=CHECKOUT,
            env=_environment() | dict(part.variables),
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its children end with it
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_CORE, (0, 0)),
        )

    @property
    def is_over(self) -> bool:
        return self._popen.poll() is not None or time.monotonic() - self._started > self._limit

    def finish(self) -> Result:
        seconds, status = time.monotonic() - self._started, self._popen.poll()
        failure = None
        if status is None:
            failure = f"it ran out of time at {self._limit:.0f} s and was aborted; raise MINUTES"
            self._popen.send_signal(signal.SIGABRT)  # Python then prints where it is stuck
            with suppress(subprocess.TimeoutExpired):
                self._popen.wait(_LAST_WORD_SECONDS)
        elif status not in self.part.good_statuses:
            failure = f"exit status {status}" if status > 0 else f"signal {-status}"
        self.kill()
        with self._output as file:
            file.seek(0)
            return Result(self.part.name, failure, seconds, file.read().decode(errors="replace"))

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process can be stuck in the driver
            self._popen.wait(_LAST_WORD_SECONDS)


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not is_secret(name)}
    kept.pop("TRITON_INTERPRET", None)
    return kept | {
        "PYTHONPATH": os.pathsep.join(filter(None, (str(CHECKOUT), os.getenv("PYTHONPATH")))),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
