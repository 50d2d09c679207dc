"""Copies between the host and the GPU: many arrays in one upload, and a read that waits later."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

# By name, int64 or float64. The last is the heap: flat, and of any length.
Arrays = Mapping[str, NDArray[Any]]

_ALIGNMENT = 2  # words; Triton would compile a kernel again for a pointer that is less aligned


def packed_words(arrays: Arrays) -> int:
    return sum(_aligned(array.size) for array in arrays.values())


def pack(arrays: Arrays, device: torch.device, spare_words: int = 0) -> Tensor:
    """`[words]` on the host. PyTorch reuses pinned memory only once its upload is done."""
    size = packed_words(arrays) + spare_words
    packed = torch.empty(size, dtype=torch.int64, pin_memory=device.type == "cuda")
    words, start = packed.numpy(), 0
    for array in arrays.values():
        words[start : start + array.size] = array.ravel().view(words.dtype)
        start += _aligned(array.size)
    return packed


def unpack(packed: Tensor, arrays: Arrays) -> dict[str, Tensor]:
    """Views of `packed` in the shapes of `arrays`. The heap takes all that is left."""
    views, start = {}, 0
    *names, heap = arrays
    for name in names:
        array = arrays[name]
        view = packed[start : start + array.size]
        if array.dtype.kind == "f":
            view = view.view(torch.float64)
        views[name] = view.view(array.shape)
        start += _aligned(array.size)
    return views | {heap: packed[start:]}


def upload(arrays: Arrays, device: torch.device, spare_words: int = 0) -> dict[str, Tensor]:
    """The heap gets `spare_words` more, which hold anything."""
    return unpack(pack(arrays, device, spare_words).to(device, non_blocking=True), arrays)


def start_read(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """The function waits for this tensor, but not for work that is launched after this call."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
    host.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def wait() -> NDArray[Any]:
        if copied is not None:
            copied.synchronize()
        return host.numpy()

    return wait


def _aligned(words: int) -> int:
    return words + -words % _ALIGNMENT
