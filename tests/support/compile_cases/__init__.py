"""The launches that `compile_kernel` compiles: a module for each family of kernels."""

import torch


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
