"""The DFlash network, shared by the server and the trainer.

Every layer's keys and values for the context come from one fusion of the target's aux states. A
block attends to those before its anchor, and to itself. The trainer brings its own attention.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter

from torch import Tensor

from tgi_eagle.backends.base import Backend, Pass
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.drafts.kinds.dflash.config import DFlashConfig
from tgi_eagle.drafts.kinds.transformer import Attend, Embeddings, load_layer
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import LayerInput
from tgi_eagle.layers.rotary import Rotary


class DFlashNetwork:
    def __init__(
        self,
        config: DFlashConfig,
        tensors: Mapping[str, Tensor],
        target: Decoder,
        backend: Backend,
        quantize: bool = False,
    ) -> None:
        """`tensors` must include a head. Without embeddings, it borrows the target's."""
        loader = DraftLoader(tensors, backend, config.rms_norm_eps, quantize)
        self.config = config
        self._backend, self._normed = backend, loader.normed
        self._embeddings = Embeddings(loader, target, scaled=False)
        self._fc, self._hidden_norm = loader.linear("fc"), loader.norm("hidden_norm")
        self._layers, self._context_layers = [], []
        for index in range(len(config.windows)):
            name = f"layers.{index}"
            input_norm = loader.norm(f"{name}.input_layernorm")
            self._layers.append(load_layer(loader, config, index, input_norm))
            kv = loader.linear(f"{name}.self_attn.k_proj", f"{name}.self_attn.v_proj")
            self._context_layers.append(kv)
        self.attention_specs = [layer.attention for layer in self._layers]
        self.context_specs = [replace(spec, heads=0) for spec in self.attention_specs]
        self._final_norm = loader.norm("norm")
        self._head = loader.linear("lm_head")

    def context_entries(self, aux: Tensor) -> list[Tensor]:
        """By layer, the keys and values `[rows, 2 * kv_heads * head_dim]`, yet to be rotated."""
        context = self._normed(self._fc(aux), self._hidden_norm)
        return [kv(context) for kv in self._context_layers]

    def __call__(self, tokens: Tensor, attend: Attend) -> Tensor:
        """From the rows of some blocks to their normed states `[rows, hidden_size]`."""
        rows = self._scaled(self._embeddings(tokens), self.config.embedding_scale)
        first_norm, *next_norms = [*(layer.input_norm for layer in self._layers), self._final_norm]
        given = LayerInput(rows, rows, first_norm)
        for index, layer in enumerate(self._layers):
            given = layer(given, partial(attend, index), next_norms[index])
        return self._normed(given.rows, given.norm)

    def logits(self, normed: Tensor) -> Tensor:
        """`[rows, hidden_size]` to `[rows, draft vocab]`."""
        return self._capped(self._uncapped_logits(normed))

    def store(self, step: Step, cache: KVCache, aux: Tensor) -> None:
        """Fills the KV cache from the target's aux states."""
        self._recorded_store(step, cache, aux, step.tokens[:0])

    def run_blocks(self, chains: Step, cache: KVCache, guessing_rows: Tensor) -> Tensor:
        """`chains` has a block for each sequence, as a chain. Returns those rows' logits."""
        size = self.config.block_size
        causal = replace(chains, chains=())  # which no kernel may take for a prompt's chunks
        if self.config.window_from_anchor:
            anchors = chains.logical_positions[::size].repeat_interleave(size)
            causal = replace(causal, logical_positions=anchors)
        ends = chains.prefix_ends[size - 1 :: size].repeat_interleave(size)
        two_way = replace(causal, prefix_ends=ends)
        (logits,) = self._recorded_blocks(causal, two_way, cache, guessing_rows)
        return self._capped(logits)

    # These are made on demand, since the trainer builds a network for each update and uses none.

    @cached_property
    def _rotary(self) -> Rotary:
        return self.config.rotary()

    @cached_property
    def _recorded_store(self) -> Pass:
        return self._backend.record(self._store)

    @cached_property
    def _recorded_blocks(self) -> Pass:
        return self._backend.record(self._run_blocks)

    def _store(self, step: Step, cache: KVCache, aux: Tensor, no_queries: Tensor) -> tuple[()]:
        rotation = self._rotary.for_step(step, self._backend)
        attention = self._backend.attention(step, cache, no_queries)
        for layer, entries in enumerate(self.context_entries(aux)):
            attention(entries, layer, self.context_specs[layer], rotation)
        return ()

    def _run_blocks(
        self, causal: Step, two_way: Step, cache: KVCache, guessing_rows: Tensor
    ) -> tuple[Tensor]:
        backend, config = self._backend, self.config
        rotation = self._rotary.for_step(causal, backend)
        attentions = {
            is_causal: backend.attention(causal if is_causal else two_way, cache)
            for is_causal in sorted(set(map(config.is_causal, range(len(self._layers)))))
        }

        def attend(layer: int, qkv: Tensor) -> Tensor:
            attention = attentions[config.is_causal(layer)]
            return attention(qkv, layer, self.attention_specs[layer], rotation)

        normed = self(backend.eager(attrgetter("tokens"), causal), attend)
        return (self._uncapped_logits(backend.take(normed, guessing_rows)),)

    def _uncapped_logits(self, normed: Tensor) -> Tensor:
        return self._scaled(self._head(normed), self.config.logit_scale)

    def _capped(self, logits: Tensor) -> Tensor:
        cap = self.config.logit_softcap
        return logits if cap is None else (logits / cap).tanh() * cap

    def _scaled(self, rows: Tensor, factor: float) -> Tensor:
        return rows if factor == 1 else self._backend.scale(rows, factor)
