"""The gate of an MLP: `activation(gate) * up`."""

import triton
import triton.language as tl
from torch import Tensor

from tgi_eagle.backends.base import Activation
from tgi_eagle.backends.cuda.kernels.strides import dense_rows

_TILE = 2048  # outputs of one program


@triton.jit(do_not_specialize=["count"])
def gate_rows(
    gate_up,  # [count, 2 * WIDTH]
    out,  # [count, WIDTH]
    count,
    ROW_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    inside = (row < count) & (column < WIDTH)
    gates = gate_up + row * ROW_STRIDE + column
    x = tl.load(gates, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, mask=inside, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))
    elif ACTIVATION == "quick_gelu":
        x = x / (1 + tl.exp(-1.702 * x))
    else:
        tl.static_assert(ACTIVATION == "relu")
        x = tl.where(x < 0, 0.0, x)
    tl.store(out + row * WIDTH + column, x * up, mask=inside)


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    """`[rows, 2 * width]` to `[rows, width]`."""
    gate_up = dense_rows(gate_up)
    count, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(count, width)
    if count:
        block_n = min(triton.next_power_of_2(width), _TILE)
        block_m = _TILE // block_n
        gate_rows[triton.cdiv(count, block_m), triton.cdiv(width, block_n)](
            gate_up=gate_up,
            out=out,
            count=count,
            ROW_STRIDE=gate_up.stride(0),
            WIDTH=width,
            ACTIVATION=activation,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
            num_warps=8,
        )
    return out
