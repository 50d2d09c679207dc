"""The learner's process. A shard starts it, and it is not a command for users."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection

from tgi_eagle.core.memory import keep_large_blocks, prefer_for_oom_kill
from tgi_eagle.learn.duty_cycle import DutyCycle

BUSY, IDLE = b"1", b"0"  # on its standard input, from a shard on a GPU

_PR_SET_PDEATHSIG = 1  # Linux's prctl.h


def main() -> None:
    # A stopped process cannot notice that its input has closed, so the kernel must end it.
    if prctl := getattr(ctypes.CDLL(None), "prctl", None):
        prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    os.umask(0o077)
    prefer_for_oom_kill()
    shard = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError):
        if os.environ.get("TGI_EAGLE_LEARNER_PRIORITY") != "normal":
            _lower_priority()  # before any thread starts, since each has its own
        shard.send_bytes(b"")  # from now on it may be stopped
        duty = DutyCycle()
        threading.Thread(target=_follow_shard, args=[duty], daemon=True).start()
        _learn(shard, duty)


def _lower_priority() -> None:
    os.nice(19)
    with suppress(AttributeError, OSError):  # only Linux has it, and a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _follow_shard(duty: DutyCycle) -> None:
    while news := os.read(sys.stdin.fileno(), 4096):
        if news.endswith(BUSY):
            duty.is_idle.clear()
        else:
            duty.is_idle.set()
    os._exit(0)


def _learn(shard: Connection, duty: DutyCycle) -> None:
    from tgi_eagle.core.logs import configure_logging

    configure_logging(verbose=False)
    from tgi_eagle.backends import create_backend
    from tgi_eagle.core.errors import one_line
    from tgi_eagle.learn.learner import Learner
    from tgi_eagle.learn.light_target import load_light_target
    from tgi_eagle.learn.memory import limit_gpu_memory
    from tgi_eagle.learn.messages import Job, Problem

    try:
        job: Job = shard.recv()
        backend = create_backend(job.options.backend, job.options)
        if job.gpu_bytes:
            limit_gpu_memory(backend.device, job.gpu_bytes)
        else:
            keep_large_blocks()  # the learner gives them back when it waits
        target = load_light_target(job.options, backend, job.model_name)
        Learner(job, target, shard, duty).run()
    except (EOFError, ConnectionError):
        raise
    except Exception as error:
        shard.send(Problem(f"The learner failed: {type(error).__name__}: {one_line(error)}"))
        os._exit(1)  # at once, so that its status is there when its connection closes


if __name__ == "__main__":
    main()
