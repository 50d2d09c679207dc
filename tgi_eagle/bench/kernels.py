"""Times the CPU kernels on SmolVLM-256M's shapes, in turns with the processor's own limits."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch
from torch import Tensor

from tgi_eagle.backends import create_backend
from tgi_eagle.backends.base import Norm, Projection
from tgi_eagle.backends.cpu import CpuBackend
from tgi_eagle.backends.cpu.library import Storage
from tgi_eagle.backends.precision import WeightType, choose_precision
from tgi_eagle.backends.scaled_weights import Int4Weight, ScaledInt8Weight
from tgi_eagle.backends.weight_types import Int8Weight, Int16Weight
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.towers.encoder import row_slices

Work = Callable[[], object]

_PATCHES, _TOWER_WIDTH, _TOWER_INNER, _TOWER_HEADS = 1024, 768, 3072, 12
_WIDTH, _INNER, _QKV = 576, 1536, 960
_LAYERS = 38  # as many weights as its 30 layers and its head have
_DECODER_WEIGHTS = _LAYERS * _WIDTH * (_QKV + _WIDTH + 3 * _INNER)
_STEP_ROWS = (1, 8, 16)
_PROMPT_ROWS = 256
_ROUNDS = 21


@torch.inference_mode()
def time_kernels(options: ModelOptions) -> str:
    backend = create_backend(options.backend or "cpu", options)
    if not isinstance(backend, CpuBackend):
        raise SetupError("--synthetic kernels times the cpu backend only")
    precision = choose_precision(options, backend)
    dtype = torch.float32 if options.dtype == "float32" else torch.bfloat16
    tower = _tower_layer(backend, partial(_random_layer, precision.tower, dtype))
    decoder = _decoder_layers(backend, partial(_random_layer, precision.decoder, dtype))
    storage, prompt = _arithmetic(precision.decoder, options), torch.randn(_PROMPT_ROWS, _WIDTH)
    lines = [f"{precision.name} on {backend}"]
    with backend.stepping():
        for name, work, products, kind in (
            ("Tower, products", *tower, _arithmetic(precision.tower, options)),
            ("Tower, attention", *_tower_attention(backend), Storage.FLOAT32),
            ("Prompt, products", partial(decoder, prompt), len(prompt) * _DECODER_WEIGHTS, storage),
        ):
            seconds, share = _in_turns(work, partial(backend.multiply_at_peak, kind, products))
            speed = products / seconds / 1e9
            lines.append(f"{name:17} {speed:6.0f} G multiply-adds/s, {share:.0%} of the peak")
        lines += _steps("Step", backend, decoder, int(_DECODER_WEIGHTS * precision.weight_bytes))
        if type(precision.head(prompt)) is not type(precision.decoder(prompt)):
            before = backend.packed_bytes
            layers = _decoder_layers(backend, partial(_random_layer, precision.head, dtype))
            lines += _steps("Head type", backend, layers, backend.packed_bytes - before)
    return "\n".join(lines)


def _arithmetic(kind: WeightType, options: ModelOptions) -> Storage:
    """What the kernels multiply this type of weight in."""
    weight = kind(torch.ones(1, _WIDTH))
    if isinstance(weight, Int8Weight):
        return Storage.INT8
    is_rounded = isinstance(weight, Int4Weight | ScaledInt8Weight) and options.dtype is None
    return Storage.INT16 if is_rounded or isinstance(weight, Int16Weight) else Storage.FLOAT32


def _steps(
    title: str, backend: CpuBackend, layers: Callable[[Tensor], object], size: int
) -> Iterator[str]:
    read = backend.prepare_read_at_peak(size)
    for rows in _STEP_ROWS:
        seconds, share = _in_turns(partial(layers, torch.randn(rows, _WIDTH)), read)
        name, speed = f"{title}, {rows}-row", size / seconds / 1e9
        yield f"{name:17} {speed:6.1f} GB/s, {share:.0%} of the memory's bandwidth"


def _random_layer(kind: WeightType, dtype: torch.dtype, outputs: int, inputs: int) -> Projection:
    weight = kind((torch.randn(outputs, inputs) * inputs**-0.5).to(dtype))
    return Projection(weight, torch.zeros(outputs))


def _tower_layer(backend: CpuBackend, random: Callable[[int, int], Projection]) -> tuple[Work, int]:
    """With its norms, activation and residuals, and its number of multiply-adds."""
    width, inner = _TOWER_WIDTH, _TOWER_INNER
    qkv, output = backend.linear(random(3 * width, width)), backend.linear(random(width, width))
    up, down = (
        backend.linear(random(inner, width), "gelu_tanh"),
        backend.linear(random(width, inner)),
    )
    hidden, norm = torch.randn(_PATCHES, width), Norm(torch.ones(width), 1e-6, torch.zeros(width))

    def work() -> None:
        for own in row_slices(_PATCHES, backend):
            qkv(hidden[own], norm)
            state = output(hidden[own], residual=hidden[own])
            down(up(state, norm), residual=state)

    return work, _PATCHES * width * (4 * width + 2 * inner)


def _tower_attention(backend: CpuBackend) -> tuple[Work, int]:
    attention = backend.encoder_attention(_PATCHES, _TOWER_HEADS, _TOWER_WIDTH // _TOWER_HEADS)
    qkv, slices = torch.randn(_PATCHES, 3 * _TOWER_WIDTH), row_slices(_PATCHES, backend)

    def work() -> None:
        for own in slices:
            attention.store(qkv[own], own.start)
        for own in slices:
            attention.attend(own.start, own.stop, (0, _PATCHES))

    return work, 2 * _PATCHES**2 * _TOWER_WIDTH


def _decoder_layers(
    backend: CpuBackend, random: Callable[[int, int], Projection]
) -> Callable[[Tensor], object]:
    """Without attention."""
    qkv, output = random(_QKV, _WIDTH), random(_WIDTH, _WIDTH)
    gate_up, down = random(2 * _INNER, _WIDTH), random(_WIDTH, _INNER)
    layers = [  # each has its own copy of the weights
        (*map(backend.linear, (qkv, output, down)), backend.gated_linear(gate_up, "silu"))
        for _ in range(_LAYERS)
    ]
    norm = Norm(torch.ones(_WIDTH), 1e-6)

    def work(hidden: Tensor) -> tuple[Tensor]:
        for qkv, output, down, gate_up in layers:
            qkv(hidden, norm)
            hidden = output(hidden, norm, residual=hidden)
            hidden = down(gate_up(hidden, norm), residual=hidden)
        return (hidden,)

    return backend.record(work)


def _in_turns(work: Work, limit: Work) -> tuple[float, float]:
    """The medians of the work's seconds, and of the share of them that the limit takes."""
    pairs = [(_seconds(work), _seconds(limit)) for _ in range(_ROUNDS)]
    return median(own for own, _ in pairs), median(least / own for own, least in pairs)


def _seconds(work: Work) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started
