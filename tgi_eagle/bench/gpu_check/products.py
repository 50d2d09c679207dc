"""Times a layer's products by each type of quantised weight against the dense ones."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from tgi_eagle.backends.base import Projection
from tgi_eagle.backends.cuda import CudaBackend
from tgi_eagle.backends.scaled_weights import Fp8Weight, Int4Weight, ScaledInt8Weight, ScaledWeight
from tgi_eagle.backends.timing import time_call, warm_median
from tgi_eagle.backends.weight_types import DenseWeight, Weight

_SHAPES = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # Llama-3.1-8B's
_ROWS = (1, 16, 32, 64, 128, 256, 320, 4096)
_LAYERS = 4  # so that no weight is still in the L2 cache when its turn comes again
_REPLAYS = 5
_CHECKED_OUTPUTS = 200


def _random_bytes(outputs: int, width: int, below: int) -> Tensor:
    """A prime number of rows, repeated: drawing them all would take longer than the timing."""
    generator = torch.Generator().manual_seed(below)
    rows = torch.randint(below, (251, width), generator=generator, dtype=torch.uint8)
    return rows.repeat(-(-outputs // len(rows)), 1)[:outputs]


def _scales(outputs: int, inputs: int, group_size: int) -> Tensor:
    return (1 + _random_bytes(outputs, -(-inputs // group_size), 100)) * 1e-4


def _dense(outputs: int, inputs: int) -> Weight:
    return DenseWeight(_random_bytes(outputs, inputs, 256).bfloat16().sub_(128).mul_(1e-4))


def _int4(outputs: int, inputs: int, group_size: int, has_zeros: bool = False) -> Weight:
    codes, scales = _random_bytes(outputs, inputs // 2, 256), _scales(outputs, inputs, group_size)
    zeros = _random_bytes(outputs, scales.shape[1], 16) if has_zeros else None
    return Int4Weight(codes, scales.half(), zeros, inputs, group_size)


def _int8(outputs: int, inputs: int) -> Weight:
    codes = _random_bytes(outputs, inputs, 256).view(torch.int8)
    return ScaledInt8Weight(codes, _scales(outputs, inputs, inputs), None, inputs, inputs)


def _fp8(outputs: int, inputs: int) -> Weight:
    codes = _random_bytes(outputs, inputs, 256).bitwise_and_(0xF7)  # which leaves no NaN
    scales = _scales(outputs, inputs, 128)
    return Fp8Weight(codes.view(torch.float8_e4m3fn), scales, None, inputs, 128)


_WEIGHTS: dict[str, Callable[[int, int], Weight]] = {
    "dense": _dense,
    "int4, 32": partial(_int4, group_size=32),
    "int4, 128, zeros": partial(_int4, group_size=128, has_zeros=True),
    "int8, row": _int8,
    "fp8, 128": _fp8,
}


def time_products(
    backend: CudaBackend, shapes: Sequence[tuple[int, int]] = _SHAPES, counts: Sequence[int] = _ROWS
) -> Iterator[str]:
    """Yields the lines of a table. It raises if a product is wrong."""
    torch.manual_seed(0)
    yield f"Microseconds for a layer's products in {backend.dtype}, and the speed against dense"
    yield f"{'Rows':<18}" + "".join(f"{count:>14}" for count in counts)
    dense: list[float] = []
    for name, make in _WEIGHTS.items():
        seconds = _time_layer(backend, [make(*shape) for shape in shapes], counts)
        dense = dense or seconds
        pairs = zip(seconds, dense, strict=True)
        yield f"{name:<18}" + "".join(f"{1e6 * s:>8.0f} {d / s:>4.2f}x" for s, d in pairs)


def _time_layer(backend: CudaBackend, weights: list[Weight], counts: Sequence[int]) -> list[float]:
    """In a CUDA graph, since launching a small product takes longer than running it."""
    layers = [[backend.linear(Projection(each)) for each in weights] for _ in range(_LAYERS)]

    def run(inputs: list[Tensor]) -> None:
        for layer in layers:
            for linear, rows in zip(layer, inputs, strict=True):
                linear(rows)

    def timed(count: int) -> float:
        device, dtype = backend.device, backend.dtype
        inputs = [torch.randn(count, w.shape[1], device=device, dtype=dtype) for w in weights]
        for weight, linear, rows in zip(weights, layers[0], inputs, strict=True):
            if isinstance(weight, ScaledWeight):
                _check(weight, rows, linear(rows))
        recorder = backend.create_recorder()
        recorder.warm_up(partial(run, inputs))
        replay = recorder.capture(partial(run, inputs))
        seconds = warm_median(
            lambda: time_call(lambda: [replay() for _ in range(_REPLAYS)], backend)
        )
        recorder.close()
        return seconds / (_REPLAYS * _LAYERS)

    return [timed(count) for count in counts]


def _check(weight: ScaledWeight, rows: Tensor, result: Tensor) -> None:
    """The last outputs, where a wrong offset would show."""
    last = slice(-_CHECKED_OUTPUTS, None)
    part = weight.shard(last, slice(None))
    expected = rows.float() @ part.dequantize().to(rows.device).T
    error = float((result[:, last] - expected).norm() / expected.norm())
    if not error < max(torch.finfo(result.dtype).eps, 1e-5):
        kind, shape = type(weight).__name__, list(weight.shape)
        raise ArithmeticError(f"{len(rows)} rows times {kind} {shape} are off by {error:.2%}")
