"""The decoder's layers and head, or one tensor parallel rank's slice of them."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.kv_cache import KVCache, KVCacheShape
from tgi_eagle.core.layer_groups import LayerGroups
from tgi_eagle.core.step import Step
from tgi_eagle.core.windowed_cache import WindowedKVCache
from tgi_eagle.layers.decoder_layer import LayerInput, LayerLoader
from tgi_eagle.layers.partition import TpPartition
from tgi_eagle.layers.spec import DecoderSpec
from tgi_eagle.layers.vocabulary import load_head
from tgi_eagle.layers.weights import Weights


class DecoderStack:
    def __init__(self, loader: LayerLoader, cache_dtype: torch.dtype | None = None) -> None:
        spec, weights, own = loader.spec, loader.weights, loader.partition
        self.spec, self.backend, self.group = spec, loader.backend, loader.group
        self.final_norm = loader.norm("model.norm")
        packed_before = self.backend.packed_bytes
        self._layers = [loader.layer(index) for index in range(len(spec.layers))]
        self._has_adapters = bool(loader.adapters)
        self.head = load_head(loader)
        self.packed_bytes = self.backend.packed_bytes - packed_before
        ranks = range(self.group.size)
        self._vocabulary_shares = [
            len(TpPartition.of(spec, r, len(ranks)).vocabulary) for r in ranks
        ]

        self._cache_shape = KVCacheShape(len(spec.layers), len(own.kv_heads), spec.head_dim)
        self._cache_dtype = cache_dtype or self.backend.dtype
        self._cache_scales = _cache_scales(spec, weights) if cache_dtype else None
        self.slot_bytes = self._cache_shape.slot_elements * self._cache_dtype.itemsize
        self.layer_groups: LayerGroups | None = None
        if not self.backend.batch_invariant:  # the cpu backend's recorded pass has one page table
            windows = [layer.window for layer in spec.layers]
            self.layer_groups = LayerGroups.of(windows, self.backend.page_size)
        self._pass = cache(lambda *fixed: self.backend.record(partial(self._run, *fixed)))

    def create_kv_cache(self, slots: int, windowed: bool = False) -> KVCache:
        """A `windowed` one has the pages of `layer_groups`, and needs a manager to map them."""
        shape, device = self._cache_shape, self.backend.device
        dtype, scales = self._cache_dtype, self._cache_scales
        if windowed:
            assert self.layer_groups is not None
            return WindowedKVCache(self.layer_groups, shape, slots, device, dtype, scales)
        return KVCache(shape, slots, device, dtype, scales)

    def run(
        self, embeddings: Tensor, step: Step, cache: KVCache, aux_layer_ids: Sequence[int]
    ) -> tuple[Tensor, ...]:
        """The last state, and those at `aux_layer_ids` side by side.

        Only a step with images has DeepStack's vectors beside its embeddings, and adds them.
        """
        deepstack_layers = embeddings.shape[1] // self.spec.hidden_size - 1
        return self._pass(tuple(aux_layer_ids), deepstack_layers)(step, cache, embeddings)

    def logits(self, hidden: Tensor) -> Tensor:
        """`[rows, hidden_size]`, before the final norm, to `[rows, vocab_size]`."""
        own, shares = self.head.linear(hidden, self.final_norm), self._vocabulary_shares
        if self.group.size == 1:
            return own
        parts = self.group.all_gather(functional.pad(own, (0, shares[0] - own.shape[1])))
        return torch.cat([part[:, :size] for part, size in zip(parts, shares, strict=True)], dim=1)

    def memory(self) -> tuple[int, int]:
        """The least free bytes of any rank, and the most scratch of any since the last call."""
        scratch = self.backend.peak_scratch()
        ranks = self.group.all_gather_object((self.backend.free_memory(), scratch))
        return min(free for free, _ in ranks), max(scratch for _, scratch in ranks)

    def ping(self) -> None:
        self.group.all_reduce(torch.zeros(1, device=self.backend.device))
        self.backend.wait()

    def _run(
        self,
        aux_layer_ids: tuple[int, ...],
        deepstack_layers: int,
        step: Step,
        cache: KVCache,
        embeddings: Tensor,
    ) -> tuple[Tensor, ...]:
        backend, width = self.backend, self.spec.hidden_size
        hidden = backend.columns(embeddings, 0, width) if deepstack_layers else embeddings
        attentions = self._attentions(step, cache)
        rotaries = dict.fromkeys(layer.rotary for layer in self.spec.layers)
        rotations = {rotary: rotary.for_step(step, backend) for rotary in rotaries}
        adapters = backend.eager(_row_adapters, step) if self._has_adapters else None
        aux = {0: hidden}
        first_norm, *next_norms = [*(layer.input_norm for layer in self._layers), None]
        given = LayerInput(hidden, hidden, first_norm)
        for index, layer in enumerate(self._layers):
            rotation = rotations[self.spec.layers[index].rotary]
            attend = partial(attentions[index], spec=layer.attention, rotation=rotation)
            given = layer(given, attend, next_norms[index], adapters)
            if index < deepstack_layers:
                vectors = backend.columns(embeddings, (index + 1) * width, (index + 2) * width)
                residual = backend.add(given.residual, vectors)
                given = LayerInput(residual, residual, next_norms[index])
            if index + 1 in aux_layer_ids:
                aux[index + 1] = given.residual
        hidden = given.residual
        if not aux_layer_ids:
            return hidden, backend.columns(hidden, 0, 0)
        return hidden, backend.concat([aux[layer_id] for layer_id in aux_layer_ids])

    def _attentions(self, step: Step, cache: KVCache) -> dict[int, Callable[..., Tensor]]:
        """By layer. The layers of a group share what the backend prepares for their step."""
        if not isinstance(cache, WindowedKVCache):
            attention = self.backend.attention(step, cache)
            return {index: partial(attention, layer=index) for index in range(len(self._layers))}
        assert self.layer_groups is not None
        attentions: dict[int, Callable[..., Tensor]] = {}
        for layers, group in zip(self.layer_groups.layers, cache.by_group(step), strict=True):
            attention = self.backend.attention(*group)
            for place, index in enumerate(layers):
                attentions[index] = partial(attention, layer=place)
        return attentions


def _row_adapters(step: Step) -> Tensor:
    return step.adapters[step.owners]


def _cache_scales(spec: DecoderSpec, weights: Weights) -> list[tuple[float, float]]:
    """A checkpoint that was calibrated for an 8-bit KV cache has them. Otherwise they are 1."""

    def scale(layer: int, part: str) -> float:
        spellings = (f"{part}_scale", f"{part}_proj.{part}_scale", "kv_scale")
        for name in (f"model.layers.{layer}.self_attn.{spelling}" for spelling in spellings):
            if name in weights:
                stored = weights.stored[name].read(())
                if stored.numel() != 1 or not 0 < float(stored) < torch.inf:
                    raise SetupError(f"{weights.source}: {name} must be one number above 0")
                return float(stored)
        return 1.0

    return [(scale(layer, "k"), scale(layer, "v")) for layer in range(len(spec.layers))]
