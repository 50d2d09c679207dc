"""Finds the compiled kernels that suit this processor, and declares their C interface."""

import ctypes
import os
import struct
from collections.abc import Sequence
from ctypes import c_char_p, c_float, c_int64, c_void_p, sizeof
from enum import IntEnum
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.core.errors import SetupError

# The builds of setup.py, fastest first.
_INSTRUCTION_SETS = ("amx", "avx512_vnni", "avx512", "avx_vnni", "avx2", "baseline")
_CHOICE_VARIABLE = "TGI_EAGLE_INSTRUCTION_SET"
_MAX_ARGUMENTS = 10

# The kernels' parameters, in the order of api.cpp: P is a pointer, q an integer and d a float.
SIGNATURES = {
    "linear": "PPqPPdPPP",
    "pack_integers": "PqqqqP",
    "norm": "PqqPPdPP",
    "check_pages": "P",
    "paged_attention": "PPPPPqqP",
    "store_heads": "PPPqqqqqP",
    "encoder_attention": "PPqqqqqdP",
    "take": "PqqqPqP",
    "copy_columns": "PqqqqqqP",
    "add": "PPqqP",
    "scale": "PdqqP",
    "mask_columns": "PPPqqP",
    "multiply_at_peak": "qqq",
    "read_at_peak": "Pqq",
    "take_scaled": "PPqP",
}


class InstructionSetError(SetupError):
    """The user asked for a build that cannot run, so no other may stand in."""


class Storage(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    INT16 = 3
    FLOAT16 = 4
    INT4 = 5
    SCALED_INT8 = 6
    FP8 = 7


ACTIVATIONS = (None, "silu", "gelu_tanh", "gelu", "quick_gelu", "relu")  # in the order of types.h


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class _Structure(ctypes.Structure):
    def point(self, field: str, tensor: Tensor) -> None:
        """Sets a pointer, and keeps its tensor for as long as the structure lives."""
        setattr(self, field, address(tensor, *tensor.shape, dtype=tensor.dtype))
        setattr(self, f"_{field}_tensor", tensor)


class PackedLinear(_Structure):
    _fields_ = (
        _fields(c_void_p, "panels bias scales lora_panels")
        + _fields(c_int64, "inputs outputs lora_rank group_size storage activation is_gated")
        + _fields(c_void_p, "input_ids")
        + _fields(c_int64, "columns scale_storage has_zeros rounds_rows")
    )


class StepPlan(_Structure):
    _fields_ = (
        _fields(c_void_p, "logical_positions slots owners prefix_ends branch_slots page_table")
        + _fields(c_void_p, "query_rows cache")
        + _fields(c_int64, "rows queries sequences branch_width table_width page_size prefix_start")
        + _fields(c_int64, "layers kv_heads cache_slots head_dim")
    )


class AttentionLayer(_Structure):
    _fields_ = (
        _fields(c_void_p, "query_norm key_norm")
        + _fields(c_int64, "index heads kv_heads head_dim window")
        + _fields(c_float, "scale query_eps key_eps")
    )


class RecordedCall(_Structure):
    _fields_ = _fields(c_int64, "kernel") + _fields(
        c_int64 * _MAX_ARGUMENTS, "constants variable_ids"
    )


STRUCTURES = (PackedLinear, StepPlan, AttentionLayer, RecordedCall)


class Kernels:
    """One build of the kernels, with its threads."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        def declare(name: str, result: Any, *parameters: Any) -> Any:
            function = getattr(library, f"eagle_{name}")
            function.restype, function.argtypes = result, parameters
            return function

        pointer, size = c_void_p, c_int64
        self.lanes: int = declare("lanes", size)()
        self._pool = declare("create_pool", pointer, size)(threads)
        self._call = declare("call", c_char_p, pointer, size, c_char_p)
        self._replay = declare("replay", c_char_p, pointer, pointer, size, c_char_p)
        self.top_k_logprobs = declare(
            "top_k_logprobs", size, pointer, size, c_float, size, pointer, pointer
        )
        self.add_gumbel_noise = declare(
            "add_gumbel_noise", None, pointer, size, c_float, size, pointer, pointer
        )
        self._numbers = {name: number for number, name in enumerate(SIGNATURES)}

    def call(self, kernel: str, arguments: Sequence[int | float]) -> None:
        packed = struct.pack(SIGNATURES[kernel], *arguments)
        if error := self._call(self._pool, self._numbers[kernel], packed):
            raise IndexError(error.decode())

    def encode(
        self, kernel: str, constants: Sequence[int | float], variable_ids: Sequence[int]
    ) -> RecordedCall:
        words = memoryview(struct.pack(SIGNATURES[kernel], *constants)).cast("q")
        return RecordedCall(self._numbers[kernel], tuple(words), tuple(variable_ids))

    def replay(self, calls: int, count: int, variables: bytes) -> None:
        """`calls` is the address of an array of `RecordedCall`."""
        if error := self._replay(self._pool, calls, count, variables):
            raise IndexError(error.decode())


def check_dense(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(
            f"the kernels need contiguous {dtype} {list(shape)}, "
            f"not {tensor.dtype} {list(tensor.shape)} with strides {tensor.stride()}"
        )


def address(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    """Where a dense tensor starts, once it is known to be what a kernel takes on trust."""
    check_dense(tensor, shape, dtype)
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
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise SetupError(f"the CPU kernels cannot be loaded: {error}") from error
    built = _built_interface(library)
    if built != (expected := _interface()):
        differing = next((line for line in expected if line not in built), "the kernel table")
        raise SetupError(
            f"{path} was built from other source than this ({differing.split(':')[0]} differs); "
            "reinstall tgi-eagle"
        )
    return library


def _built_interface(library: ctypes.CDLL) -> list[str]:
    if not hasattr(library, "eagle_interface"):
        return []
    library.eagle_interface.restype = c_char_p
    lines: list[str] = library.eagle_interface().decode().splitlines()
    return lines


def _interface() -> list[str]:
    """Each structure's size, with its fields' offsets and sizes, then each kernel's signature."""
    lines = []
    for structure in STRUCTURES:
        line = f"{structure.__name__}:{sizeof(structure)}"
        for name, *_ in structure._fields_:
            field = getattr(structure, name)
            line += f" {name}@{field.offset}:{field.size}"
        lines.append(line)
    return lines + [f"{name}:{signature}" for name, signature in SIGNATURES.items()]


def instruction_sets() -> list[str]:
    """The builds that are installed and that this processor runs, fastest first."""
    supports = _open("baseline").eagle_supports
    return [name for name in _INSTRUCTION_SETS if _path(name) and supports(name.encode())]


def choose_instruction_set(name: str | None = None) -> str:
    """The named build, else the user's, else the fastest. AMX faults unless this was called."""
    usable = instruction_sets()
    chosen = name or os.getenv(_CHOICE_VARIABLE) or usable[0]
    if chosen not in usable:
        raise InstructionSetError(
            f"{_CHOICE_VARIABLE} is {chosen!r}, but here it can be {', '.join(usable)}"
        )
    return chosen


@cache
def load_kernels(instruction_set: str, threads: int) -> Kernels:
    return Kernels(_open(instruction_set), threads)
