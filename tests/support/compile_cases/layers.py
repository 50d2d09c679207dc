from typing import get_args

import torch

from tests.support.compile_cases import meta
from tgi_eagle.backends.base import Activation, Norm
from tgi_eagle.backends.cuda.kernels.activation import gate
from tgi_eagle.backends.cuda.kernels.norm import add_norm, norm


def _norms(width):
    """An RMS norm and a LayerNorm."""
    weight = meta(width, dtype=torch.float32)
    return Norm(weight, 1e-6), Norm(weight, 1e-6, weight)


def usual():
    rows, (rms, _) = meta(3, 5376), _norms(5376)
    add_norm(rows, rows, rms, rms, rows.dtype)  # Gemma3-27B
    gate(meta(3, 2 * 14336), "silu")


def wide():
    for width in (576, 1152, 1280, 2560, 3584, 4096, 5376, 8192):
        rows, (rms, layer_norm) = meta(3, width), _norms(width)
        add_norm(rows, rows, None, rms, rows.dtype)
        add_norm(rows, rows, rms, rms, rows.dtype)
        norm(rows, rms, None, rows.dtype)
        norm(rows, layer_norm, rows, rows.dtype)
    for width in (3 * 4096, 3 * 8192):  # a draft's three aux states
        norm(meta(3, width), _norms(width)[0], None, torch.bfloat16)
    for activation in get_args(Activation):
        for width in (3420, 28672):
            gate(meta(3, 2 * width), activation)
