"""A CUDA graph's double, which keeps the operations and kernel launches, and replays only those.

No Python of the captured function runs again. So, as on a GPU, a number that it read from the host
stays what it was, and a tensor that has been replaced since is still the one that is read.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

# These wait for the device, or bring memory from the host.
_HOST_OPERATIONS = {"_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "equal"}
_HOST_FUNCTIONS = {"tolist", "numpy", "cpu", "unique", "pin_memory"}


class CaptureError(AssertionError):
    pass


@contextmanager
def kernel_launches(on_launch):
    """Calls `on_launch(kernel, run, tensors)` in place of each launch, with PyTorch modes off."""
    original = InterpretedFunction.run

    def launch(kernel, *args, **kwargs):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            on_launch(kernel, partial(original, kernel, *args, **kwargs), tensors)

    with mock.patch.object(InterpretedFunction, "run", launch):
        yield


class _NoHostFunctions(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in _HOST_FUNCTIONS:
            raise CaptureError(f"`{function.__name__}` cannot be captured")
        return function(*args, **kwargs or {})


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.allocated = [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        indices = tree_leaves(args[1]) if name.startswith("index") and len(args) > 1 else ()
        has_mask = any(getattr(each, "dtype", None) == torch.bool for each in indices)
        if name in _HOST_OPERATIONS or has_mask:
            raise CaptureError(f"`{name}` cannot be captured")
        result = operation(*args, **kwargs)
        given = {_address(each) for each in _tensors((args, kwargs))}
        fresh = [each if _address(each) not in given else None for each in _tensors(result)]
        self.allocated += [each for each in fresh if each is not None]
        writes = operation._schema.is_mutable or operation.namespace == "c10d"
        if "empty" not in name and (writes or any(each is not None for each in fresh)):
            self.calls.append(partial(_repeat, operation, args, kwargs, fresh))
        return result

    def on_launch(self, kernel, run, tensors):
        self.calls.append(run)
        run()


def _repeat(operation, args, kwargs, fresh):
    """Results land where the capture's did."""
    result = operation(*args, **kwargs)
    for kept, new in zip(fresh, _tensors(result), strict=True):
        if kept is not None:
            kept.copy_(new)
    if operation.namespace == "c10d":
        tree_leaves(result)[-1].wait()


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage()._cdata


class Graph:
    def __init__(self, calls, allocated):
        self.calls, self._allocated = calls, allocated
        self.replays, self.is_destroyed = 0, False

    def replay(self):
        assert not self.is_destroyed
        self.replays += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            for call in self.calls:
                call()
            # The pool is shared, so nothing in it outlasts a replay.
            for tensor in self._allocated:
                tensor.untyped_storage().fill_(0xFF)


class RecorderDouble:
    def __init__(self):
        self.graphs = []

    def warm_up(self, work):
        return work()

    def capture(self, work):
        capture = _Capture()
        with kernel_launches(capture.on_launch), _NoHostFunctions(), capture:
            work()
        self.graphs.append(graph := Graph(capture.calls, capture.allocated))
        return lambda: graph.replay()

    def close(self):
        for graph in self.graphs:
            graph.is_destroyed = True
