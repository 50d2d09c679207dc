"""Counts what a step on the cuda backend asks of a GPU."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu import HostReads
from tests.support.graph_double import Graph, kernel_launches
from tgi_eagle.backends.cuda import CudaBackend, transfer


class _Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self._counts["operations"] += 1
        return operation(*args, **kwargs or {})


@contextmanager
def counted():
    """`operations` are all that is dispatched or launched outside graphs, views included."""
    counts = Counter()

    def counting(owner, name, kind):
        original = getattr(owner, name)

        def call(*args, **kwargs):
            counts[kind] += 1
            return original(*args, **kwargs)

        return mock.patch.object(owner, name, call)

    def on_launch(kernel, run, tensors):
        counts["operations"] += 1
        run()

    with ExitStack() as stack:
        stack.enter_context(counting(transfer, "pack", "uploads"))
        stack.enter_context(counting(CudaBackend, "upload", "uploads"))
        stack.enter_context(counting(Graph, "replay", "replays"))
        stack.enter_context(kernel_launches(on_launch))
        reads = stack.enter_context(HostReads())
        stack.enter_context(_Operations(counts))
        stack.enter_context(torch.inference_mode())
        yield counts
    # Packing takes the NumPy view of memory that is the host's.
    counts["reads"] = sum(not call.startswith("pack:") for call in reads.calls)
