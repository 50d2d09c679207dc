"""Finds the compiled kernels that suit this processor, and declares their C interface."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.core.errors import SetupError

# The floats in a vector that each build needs from the processor, widest first.
_LANES_NEEDED = {"avx512": 16, "avx2": 8, "baseline": 0}


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class PackedLinear(ctypes.Structure):
    _fields_ = _fields(c_void_p, "panels bias scales") + _fields(
        c_int64, "inputs outputs storage gate"
    )


class StepPlan(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "logical_positions slots owners prefix_ends branch_slots page_table")
        + _fields(c_void_p, "query_rows cache")
        + _fields(c_int64, "rows queries branch_width table_width page_size prefix_start")
        + _fields(c_int64, "cache_slots")
    )


class AttentionLayer(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "query_norm key_norm")
        + _fields(c_int64, "heads kv_heads head_dim window")
        + _fields(c_float, "scale query_eps key_eps")
    )


class Block(ctypes.Structure):
    _fields_ = (
        _fields(c_void_p, "qkv output gate_up down attention attention_norm mlp_norm")
        + _fields(c_void_p, "attention_output_norm mlp_output_norm")
        + _fields(c_int64, "rotation")
        + _fields(c_float, "eps")
    )


class DraftNetwork(ctypes.Structure):
    _fields_ = (
        _fields(Block, "layer")
        + _fields(c_void_p, "fc head aux_norms state_norm final_norm")
        + _fields(c_int64, "taps norm_before_residual norm_output")
    )


class Kernels:
    """One build of the kernels, with its threads."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        pointer: Any = c_void_p
        size: Any = c_int64
        library.eagle_create_pool.argtypes = [size]
        library.eagle_create_pool.restype = pointer
        self.lanes: int = library.eagle_lanes()
        self.pool: int = library.eagle_create_pool(threads)
        self.rms_norm = library.eagle_rms_norm
        self.rms_norm.argtypes = [pointer, pointer, size, size, pointer, c_float, pointer, pointer]
        self.linear = library.eagle_linear
        self.linear.argtypes = [pointer, pointer, pointer, size, pointer, c_float, pointer, pointer]
        self.attention = library.eagle_attention
        self.attention.argtypes = [pointer] * 3 + [size] + [pointer] * 4
        self.blocks = library.eagle_blocks
        self.blocks.argtypes = [pointer] * 3 + [size, pointer, pointer, size] + [pointer] * 3
        self.draft = library.eagle_draft
        self.draft.argtypes = [pointer] * 7 + [size] + [pointer] * 2
        self.add_gumbel_noise = library.eagle_perturb
        self.add_gumbel_noise.argtypes = [pointer, size, c_float, size, pointer, pointer]
        for name in ("rms_norm", "linear", "attention", "blocks", "draft", "add_gumbel_noise"):
            getattr(self, name).restype = None
        self.take = library.eagle_take
        self.take.argtypes = [pointer, size, size, size, pointer, size, pointer]
        self.top_k_logprobs = library.eagle_likeliest
        self.top_k_logprobs.argtypes = [pointer, size, c_float, size, pointer, pointer]
        self.take.restype = self.top_k_logprobs.restype = size


def address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Where a dense tensor starts, once it is known to be what a kernel takes on trust."""
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(
            f"the kernels need contiguous {dtype} {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        )
    return tensor.data_ptr()


def _path(instruction_set: str) -> Path | None:
    names = (f"_kernels_{instruction_set}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next(filter(Path.exists, map(Path(__file__).with_name, names)), None)


def _open(instruction_set: str) -> ctypes.CDLL:
    path = _path(instruction_set)
    if path is None:
        raise SetupError(
            "the CPU kernels were not compiled; install a C++ compiler and reinstall tgi-eagle "
            "(pip install -v shows what the compiler says)"
        )
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise SetupError(f"the CPU kernels cannot be loaded: {error}") from error


def instruction_sets() -> list[str]:
    """The builds that are installed and that this processor runs, fastest first."""
    widest = _open("baseline").eagle_widest_lanes()
    return [name for name, lanes in _LANES_NEEDED.items() if lanes <= widest and _path(name)]


@cache
def load_kernels(instruction_set: str, threads: int) -> Kernels:
    return Kernels(_open(instruction_set), threads)
