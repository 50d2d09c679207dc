"""Tensor parallel ranks: the leader of each copy of the target, and its workers."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, NoReturn

from tgi_eagle.core.errors import one_line
from tgi_eagle.core.options import ModelOptions

if TYPE_CHECKING:
    from tgi_eagle.core.group import ProcessGroup
    from tgi_eagle.core.ranks import Ranks
    from tgi_eagle.loading.target import Target

Readiness = Callable[[int], AbstractContextManager[None]]  # held by a rank while it is ready


@contextmanager
def tensor_parallel_leader(
    options: ModelOptions, ready: Readiness = lambda rank: nullcontext()
) -> Iterator["Ranks"]:
    """Only a leader gets inside. A worker serves its partition until it is shut down, and exits."""
    from tgi_eagle.backends import device_kind
    from tgi_eagle.core.ranks import join_ranks

    kind = device_kind(options.backend)
    with join_ranks(options.num_shard, kind, options.max_step_seconds) as ranks:
        if ranks.shards.rank:
            _run_worker(options, ranks.shards, ready)
        yield ranks
        if kind == "cuda" and ranks.shards.size > 1:
            from tgi_eagle.backends.cuda.recorder import close_recorders

            close_recorders()


@contextmanager
def load_leader_target(options: ModelOptions) -> Iterator[tuple["Target", "ProcessGroup"]]:
    """Yields the target, and the leaders of all its copies."""
    from tgi_eagle.engine.builder import open_target

    with tensor_parallel_leader(options) as ranks:
        target = open_target(options, ranks.shards)
        yield target, ranks.replicas
        target.decoder.shutdown()


def _run_worker(options: ModelOptions, group: "ProcessGroup", ready: Readiness) -> NoReturn:
    from tgi_eagle.backends import create_backend
    from tgi_eagle.layers.tensor_parallel import worker_loop
    from tgi_eagle.loading.target import load_stack

    _, stack, _ = load_stack(options, create_backend(options.backend, options), group)
    ending = Future[str | None]()

    def work() -> None:
        try:
            worker_loop(stack)
            ending.set_result(None)
        except Exception as error:
            ending.set_result(one_line(error))

    # On a thread, since a wait for the leader would keep signals from being handled.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    failure = None
    with suppress(KeyboardInterrupt), ready(group.rank):
        threading.Thread(target=work, daemon=True).start()
        failure = ending.result()
    if failure:
        print(f"error: rank {group.rank}: {failure}", file=sys.stderr, flush=True)
    os._exit(1 if failure else 0)  # that thread may still be waiting
