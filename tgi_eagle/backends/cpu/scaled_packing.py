"""Lays a scaled weight out as kernels/scaled_panel.h reads it."""

import torch
from torch import Tensor

from tgi_eagle.backends.cpu.library import Storage
from tgi_eagle.backends.cpu.packing import CACHE_LINE, Layout, Packed
from tgi_eagle.backends.scaled_weights import COLUMN_BLOCK, ScaledWeight

_SCALE_STORAGE = {
    torch.float32: Storage.FLOAT32,
    torch.bfloat16: Storage.BFLOAT16,
    torch.float16: Storage.FLOAT16,
}


def pack_scaled(storage: Storage, weight: ScaledWeight, layout: Layout) -> Packed:
    _check(storage, weight)
    codes, scales = weight.codes.contiguous().view(torch.uint8), weight.scales
    zeros = None if weight.zeros is None else weight.zeros.view(torch.uint8)
    if storage is Storage.SCALED_INT8:  # unsigned codes are cheaper to widen
        codes, zeros = codes ^ 0x80, None if zeros is None else zeros ^ 0x80
    if storage is Storage.FP8:  # the kernels would take a NaN for 480
        has_nan = (codes.view(torch.int8).amax(1) == 0x7F) | (codes.amax(1) == 0xFF)
        scales = scales.masked_fill(has_nan[:, None], torch.nan)
    else:
        codes = codes.view(torch.int32)

    header = [_interleaved(scales, layout)]
    if scales.dtype is torch.bfloat16:  # a word holds one of each vector, as with dense weights
        header[0] = header[0].transpose(2, 3)
    if zeros is not None:
        header.append(_interleaved(zeros, layout))
    header_bytes = torch.cat([part.flatten(1).view(torch.uint8) for part in header], dim=1)
    start = header_bytes.shape[1] + -header_bytes.shape[1] % CACHE_LINE
    body = _interleaved(codes, layout)
    size = start + body.shape[1:].numel() * body.element_size()
    panels = layout.arena.empty_like(torch.empty(len(body), size, dtype=torch.uint8, device="meta"))
    panels[:, : header_bytes.shape[1]] = header_bytes
    panels[:, start:].view(body.dtype).view(body.shape).copy_(body)
    return Packed(
        storage,
        panels,
        group_size=weight.group_size,
        input_ids=None if weight.input_ids is None else layout.arena.copy(weight.input_ids),
        columns=weight.columns,
        scale_storage=_SCALE_STORAGE[scales.dtype],
        has_zeros=zeros is not None,
    )


def _interleaved(matrix: Tensor, layout: Layout) -> Tensor:
    """From `[outputs, width]` to `[panels, width, 2, lanes]`."""
    return layout.panels(matrix).permute(0, 3, 1, 2)


def _check(storage: Storage, weight: ScaledWeight) -> None:
    """All that the kernels take on trust."""
    columns, size, zeros, ids = weight.columns, weight.group_size, weight.zeros, weight.input_ids
    if size <= 0 or size % COLUMN_BLOCK or columns % COLUMN_BLOCK or columns < weight.inputs:
        raise ValueError(f"a scaled weight's rows and groups are whole blocks of {COLUMN_BLOCK}")
    shape = (len(weight.codes), -(-columns // size))
    if weight.scales.shape != shape or weight.scales.dtype not in _SCALE_STORAGE:
        raise ValueError(f"a scaled weight needs {list(shape)} scales of 16 or 32 bits")
    if weight.codes.element_size() != 1:
        raise ValueError(f"a scaled weight's codes are bytes, not {weight.codes.dtype}")
    if zeros is not None and storage is Storage.FP8:
        raise ValueError("an FP8 weight has no zeros")
    if zeros is not None and (zeros.shape != shape or zeros.dtype is not weight.codes.dtype):
        raise ValueError(f"a scaled weight needs {list(shape)} zeros of its codes' type")
    if ids is not None:
        is_each_read = torch.equal(ids.unique(), torch.arange(weight.inputs))
        if ids.shape != (columns,) or ids.dtype is not torch.int64 or not is_each_read:
            raise ValueError("input_ids must give each column an input, and each input a column")
