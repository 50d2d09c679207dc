"""CPU tensors that pass for CUDA's, and obey its rules on mixing devices and on copies.

A mark on the storage says where a tensor is, so views, autograd and Triton's interpreter need no
help, and PyTorch's own CUDA state is never touched.
"""

import re

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.fake_device import DEVICE, Block, Pinned

_DEVICE_PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"}
_READS |= {"equal", "allclose", "__format__", "__repr__"}
_SIZED_BY_DATA = {"nonzero", "argwhere", "masked_select", "bincount", "unique"}
_SIZED_BY_DATA |= {"unique_consecutive"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_TAKE_ONLY_A_SHAPE = {"view_as", "expand_as", "reshape_as"}
_MOVE_A_MODULE = {"_has_compatible_shallow_copy_type", "__set__"}
_TAKE_NO_HOST_SCALAR = {"cat", "stack", "index_select", "gather"}
_IN_PLACE = re.compile("_?[a-z].*_|__i(add|sub|mul|div|truediv|floordiv|and|or|xor)__")
_BAD_INDEX = re.compile("out of (range|bounds)")


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def place_of(tensor):
    """A `Block`, a `Pinned`, or None for pageable memory. Call it with the mode off."""
    return getattr(tensor.untyped_storage(), "place", None)


def is_on_device(tensor):
    return isinstance(place_of(tensor), Block)


def _blocks(tensors):
    return [place for place in map(place_of, tensors) if isinstance(place, Block)]


class CudaTensors(TorchFunctionMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__":
            return self._property(function, args[0])
        if name in _MOVE_A_MODULE:
            return function(*args, **kwargs)
        try:
            if method := getattr(self, f"_on_{name.strip('_')}", None):
                return method(*args, **kwargs)
            return self._operation(function, name, args, kwargs)
        except (IndexError, RuntimeError) as error:
            # A GPU finds it in the kernel, and then fails every later call.
            if _BAD_INDEX.search(str(error)) and _blocks(tensors_in(args[1:])):
                self._gpu.fail(f"`{name}` trips an assertion on the device ({error})")
            raise

    def _property(self, getter, tensor):
        name, value = getattr(getter.__self__, "__name__", None), getter(tensor)
        if name in _DEVICE_PROPERTIES and is_on_device(tensor):
            return _DEVICE_PROPERTIES[name]
        if name == "grad" and value is not None and is_on_device(tensor):
            self._place_on_device(value)  # the backward pass runs beneath this mode
        return value

    def _operation(self, function, name, args, kwargs):
        gpu, given = self._gpu, tensors_in((*args, *kwargs.values()))
        if name in _TAKE_ONLY_A_SHAPE:
            given = given[:1]
        elif name.startswith("new_") or name.endswith("_like"):
            if kwargs.get("device") is None and is_on_device(given[0]):
                kwargs["device"] = DEVICE
            given = given[1:]
        blocks, device = _blocks(given), kwargs.get("device")
        on_device = bool(blocks) if device is None else torch.device(device).type == "cuda"
        pins = kwargs.pop("pin_memory", False)
        if device is not None and on_device:
            kwargs["device"] = "cpu"
        self._check_host_operands(name, given, has_device=bool(blocks))
        if on_device and (pins or kwargs.get("generator") is not None):
            gpu.fail(f"`{name}` on the device is given pinned memory or the host's generator")
        if blocks and name in ("numpy", "__array__"):
            gpu.fail("NumPy cannot read a tensor on the device")
        if name in _FROM_HOST_DATA and on_device:
            data = args[-1]
            if isinstance(data, Tensor):
                return self._on_to(data, DEVICE, kwargs.get("dtype"), copy=name != "as_tensor")
            return self._on_to(torch.tensor(data, dtype=kwargs.get("dtype")), DEVICE)

        result = function(*args, **kwargs)
        results = tensors_in([result])
        if pins:
            result.untyped_storage().place = Pinned()
        if not on_device and not blocks:
            return result
        fresh = [each for each in results if on_device and not is_on_device(each)]
        for tensor in fresh:
            self._place_on_device(tensor)
            if "empty" in name:
                tensor.zero_()  # or the output of a kernel that is skipped would be arbitrary
        waits = name in _READS or name in _SIZED_BY_DATA or name in _FROM_HOST_DATA
        waits |= name == "where" and len(args) + len(kwargs) == 1
        waits |= name == "repeat_interleave" and len(given) > 1 and "output_size" not in kwargs
        is_in_place = _IN_PLACE.fullmatch(name) or "out" in kwargs
        if fresh or waits or is_in_place:
            gpu.run(blocks + _blocks(fresh))
        if waits:
            gpu.wait()
        return result

    def _check_host_operands(self, name, given, has_device):
        for tensor in given:
            if isinstance(place := place_of(tensor), Block):
                continue
            if has_device and (tensor.ndim or name in _TAKE_NO_HOST_SCALAR):
                self._gpu.fail(f"`{name}` mixes tensors on the host and on the device")
            if place is not None:
                self._gpu.check_arrived(place)

    def _place_on_device(self, tensor):
        if not is_on_device(tensor):
            storage = tensor.untyped_storage()
            storage.place = self._gpu.allocate(storage.nbytes())

    def _on_to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        to_device = is_on_device(tensor) if device is None else device.type == "cuda"
        if args and isinstance(args[0], Tensor):
            to_device = is_on_device(args[0])
        copy |= to_device != is_on_device(tensor)
        memory_format = memory_format or torch.preserve_format
        result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)
        if result is tensor:
            return tensor
        if to_device:
            self._place_on_device(result)
        elif non_blocking and is_on_device(tensor):
            result.untyped_storage().place = Pinned()
        self._copied(result, tensor, non_blocking)
        return result

    def _on_cpu(self, tensor):
        return self._on_to(tensor, "cpu")

    def _on_cuda(self, tensor, device=None, non_blocking=False):
        return self._on_to(tensor, DEVICE, non_blocking=non_blocking)

    def _on_copy(self, destination, source, non_blocking=False):
        self._copied(destination, source, non_blocking)
        return destination.copy_(source)

    def _copied(self, destination, source, non_blocking):
        gpu, is_upload = self._gpu, is_on_device(destination)
        self._check_host_operands("copy_", [source], has_device=False)
        if not (blocks := _blocks([destination, source])):
            return
        use = gpu.run(blocks)
        if len(blocks) == 2:
            return
        host = source if is_upload else destination
        # Strides or another type on the host's side take a temporary, which is pageable.
        is_direct = host.is_contiguous() and source.dtype == destination.dtype
        if not (is_direct and place_of(host)):
            gpu.note("pageable")
            non_blocking = False
        if is_upload:
            gpu.note("upload")
        elif non_blocking:
            gpu.note("download")
            place_of(host).download = use
        if not non_blocking:
            gpu.wait()

    def _on_pin_memory(self, tensor):
        if is_on_device(tensor):
            self._gpu.fail("a tensor on the device cannot be pinned")
        if place_of(tensor) is None:
            tensor = tensor.clone()
            tensor.untyped_storage().place = Pinned()
        return tensor

    def _on_record_stream(self, tensor, stream):
        if not is_on_device(tensor):
            self._gpu.fail("a tensor on the host belongs to no stream")
        place_of(tensor).recorded_streams.add(stream)

    def _on_getitem(self, tensor, index):
        indices, _ = self._indices(tensor, index)
        result = tensor[index]
        if is_on_device(tensor) and not is_on_device(result):
            self._place_on_device(result)
            self._gpu.run(_blocks([tensor, result, *indices]))
        return result

    def _on_setitem(self, tensor, index, value):
        indices, is_advanced = self._indices(tensor, index)
        if not isinstance(value, Tensor):
            # Only a slice is filled with a number. Otherwise that becomes a tensor on the host.
            if is_on_device(tensor) and (is_advanced or not tensor[index].ndim):
                self._on_to(torch.tensor(value), DEVICE)
        elif not is_advanced:
            self._copied(tensor[index], value, non_blocking=False)
        else:
            self._check_host_operands("index_put_", [tensor, value], bool(_blocks([tensor, value])))
            if is_on_device(tensor):
                self._on_to(value, DEVICE)
        if is_on_device(tensor):
            self._gpu.run(_blocks([tensor, *indices, *tensors_in([value])]))
        tensor[index] = value

    def _indices(self, tensor, index):
        """Those that are tensors on the device, and whether any picks elements one by one."""
        found, is_advanced = [], False
        for part in index if isinstance(index, tuple) else [index]:
            if isinstance(part, (list, range, np.ndarray)):
                part = torch.tensor(part)
            if not isinstance(part, Tensor):
                continue
            is_advanced |= part.ndim > 0
            if is_on_device(part):
                if part.ndim and not is_on_device(tensor):
                    self._gpu.fail("a tensor on the host is indexed by one on the device")
                found.append(part)
                if part.dtype == torch.bool or not part.ndim:
                    self._gpu.wait()
            elif part.ndim and is_on_device(tensor):
                self._on_to(part, DEVICE)
        return found, is_advanced
