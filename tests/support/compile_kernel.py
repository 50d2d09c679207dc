"""Compiles the attention kernel for a GPU that need not be there."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tgi_eagle.backends.base import AttentionSpec
from tgi_eagle.backends.cuda import kernel

SHARED_BYTES = 99 << 10  # the least of any GPU since Ampere

for heads, kv_heads, head_dim, rows, stored in (
    (32, 8, 128, "bf16", torch.bfloat16),
    (9, 3, 64, "fp16", torch.float8_e5m2),
    (8, 4, 256, "bf16", torch.float8_e4m3fn),
):
    constants = kernel.constants(AttentionSpec(heads, kv_heads, head_dim, 1.0), 16, stored)
    types = dict.fromkeys(kernel.attend.arg_names, "i32") | dict.fromkeys(constants, "constexpr")
    types |= dict.fromkeys([*kernel.QueryMetadata._fields, "page_table"], "*i64")
    types |= dict.fromkeys(["keys", "values"], "*u8" if stored.itemsize == 1 else f"*{rows}")
    types |= {"queries": f"*{rows}", "out": "*fp32", "log_sums": "*fp32"}
    types |= {"key_scale": "fp32", "value_scale": "fp32"}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel.attend, types, constants), target=target)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= SHARED_BYTES
    print("mma" in compiled.asm["ptx"])
