"""`--draft self`: a 4-bit copy of the target's decoder, which reads the target's KV cache.

It runs only the root and the nodes below it, and writes their keys and values where the target's
tree will be. The target writes every slot that it reads there again, so no answer changes.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.rounding import INT4_BYTES, INT8_BYTES, round_to_int4, round_to_int8
from tgi_eagle.backends.scaled_weights import ScaledWeight
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.step import RotaryLayout, StepBuilder
from tgi_eagle.drafts.language_model.drafter import LanguageModelDrafter
from tgi_eagle.drafts.language_model.network import Network, Query
from tgi_eagle.layers.decoder_layer import LayerLoader
from tgi_eagle.layers.stack import DecoderStack
from tgi_eagle.loading.adapters import load_adapter, locate_adapters
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.drafter import SequenceData
from tgi_eagle.speculate.tree_search import Children

ONE_RANK_ONLY = "--draft self needs --num-shard 1; name a smaller model or a trained draft instead"
_MOST_ROUNDING_THREADS = 4  # more would wait for the interpreter's lock


class SelfDrafter(LanguageModelDrafter):
    sharpness = tuning.SELF_SHARPNESS
    agreement = tuning.SELF_AGREEMENT

    def __init__(self, target: Target, options: ModelOptions) -> None:
        decoder = target.decoder
        if decoder.group.size > 1:
            raise SetupError(ONE_RANK_ONLY)
        if _has_four_bits(target):
            raise SetupError(
                "--draft self is a 4-bit copy, and this model has 4 bits already; "
                "name a smaller model or a trained draft instead"
            )
        network = Network(
            _load_copy(target, options), decoder.embed, decoder.capped, target.spec.vocab_size
        )
        super().__init__(network, target, options)
        self.weight_bytes = copy_bytes(target)
        self._cache: KVCache | None = None

    def bind(self, cache: KVCache) -> None:
        self._cache, self._passes = cache, None  # the old graphs go before new ones are captured
        self._passes = self.create_passes(cache)

    def _root_children(self, sequences: list[SequenceData]) -> list[Children]:
        assert self._cache is not None, "`bind` comes first"
        # The last step's accepted nodes still lie in the slots that are about to be written.
        self._decoder.apply_edits(self._cache)
        builder = StepBuilder()
        queries = []
        for row, sequence in enumerate(sequences):
            length = len(sequence.tokens)
            builder.add_chain(
                sequence.table,
                sequence.prompt.rotary,
                length - 1,
                sequence.tokens[-1:],
                adapter=self._adapter(sequence),
            )
            queries.append(Query(row, sequence.noise, length))
        return self._run(builder, queries)

    def _layout(self, sequence: SequenceData) -> RotaryLayout:
        return sequence.prompt.rotary

    def _adapter(self, sequence: SequenceData) -> int:
        return sequence.adapter


def copy_bytes(target: Target) -> int:
    """What the copy will take. It shares the target's embeddings."""
    spec = target.spec
    layers, head = len(spec.layers) * spec.layer_parameters, spec.vocab_size * spec.hidden_size
    return int(layers * INT4_BYTES + head * INT8_BYTES)


def _has_four_bits(target: Target) -> bool:
    kinds = {matrix.kind.bits for matrix in target.weights.quantized.values()}
    return target.precision.quantize == "int4" or kinds == {4}


def _load_copy(target: Target, options: ModelOptions) -> DecoderStack:
    backend = target.backend
    located = locate_adapters(options.lora_adapters if target.adapters else None)
    adapters = [load_adapter(name, checkpoint, target) for name, checkpoint in located.items()]
    rounding = _Rounding(backend)
    # Without `quantized`, a checkpoint's 8-bit matrices are read as floats, and rounded again.
    weights = replace(
        target.weights,
        weight_type=partial(rounding.apply, round_to_int4),
        head_type=partial(rounding.apply, round_to_int8),  # 4 bits miss too many tokens
        quantized={},
    )
    loader = LayerLoader(target.spec, weights, backend, target.decoder.group, adapters)
    try:
        with rounding.pool, backend.stepping():
            return DecoderStack(loader)
    except torch.OutOfMemoryError as error:
        raise SetupError(
            f"--draft self needs {copy_bytes(target) / 1e9:.1f} GB, which the GPU does not have"
        ) from error


class _Rounding:
    """On the backend's device, since a GPU rounds billions of weights in seconds.

    On a CPU each thread takes whole rows. PyTorch's own would meet after every small operation,
    which takes minutes on a busy machine.
    """

    def __init__(self, backend: Backend) -> None:
        self._device = backend.device
        self._threads = min(backend.threads, _MOST_ROUNDING_THREADS)
        self.pool = ThreadPoolExecutor(self._threads)

    def apply(self, rounded: Callable[[Tensor], ScaledWeight], values: Tensor) -> ScaledWeight:
        if self._device.type == "cpu":
            parts = list(self.pool.map(rounded, values.chunk(self._threads)))
            return parts[0].concat(parts)
        weight = rounded(values.to(self._device))
        return replace(weight, codes=weight.codes.cpu(), scales=weight.scales.cpu())
