"""The EAGLE networks, shared by the server and the trainer.

Row i pairs the target's states at position i with token i + 1, and predicts token i + 2. EAGLE-3
fuses several states and shows attention the token beside them. EAGLE-1 fuses one state with the
token. Attention is the caller's: the server's is paged, and the trainer's is unrolled.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from torch import Tensor
from transformers import LlamaConfig

from tgi_eagle.backends.base import AttentionSpec, Backend, BlockParts, DraftParts, Projection
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.drafts.config import EMBEDDINGS, EagleConfig
from tgi_eagle.drafts.loader import DraftLoader, ResidualHeads
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.rotary import Rotary
from tgi_eagle.shims.llama import read_rotary
from tgi_eagle.speculate.drafter import DraftOutput

# From a layer's number and its queries, keys and values to what its query rows attend to.
Attend = Callable[[int, Tensor], Tensor]


def draft_rotary(config: EagleConfig) -> Rotary:
    rope = {"rope_type": "default", **(config.rope_scaling or {}), "rope_theta": config.rope_theta}
    head = LlamaConfig(hidden_size=config.head_dim, num_attention_heads=1, rope_parameters=rope)
    return read_rotary(head, None, config.mrope_section, config.mrope_interleaved)


class _Layer:
    def __init__(self, parts: DraftLoader, config: EagleConfig, index: int) -> None:
        name, backend = f"layers.{index}", parts.backend
        self.attention_spec = AttentionSpec(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            scale=config.head_dim**-0.5,
            window=config.windows[index] or config.lookback,
            query_norm=parts.norm(f"{name}.self_attn.q_norm"),
            key_norm=parts.norm(f"{name}.self_attn.k_norm"),
        )
        self.input_norm = parts.norm(f"{name}.input_layernorm")
        self.qkv = backend.linear(
            Projection.stacked(
                [parts.projection(f"{name}.self_attn.{part}_proj") for part in "qkv"]
            )
        )
        self._output = parts.linear(f"{name}.self_attn.o_proj")
        self._mlp_norm = parts.norm(f"{name}.post_attention_layernorm")
        gate, up = (parts.projection(f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        self._gate_up = backend.gated_linear(gate, up, "silu")
        self._down = parts.linear(f"{name}.mlp.down_proj")

    @property
    def parts(self) -> BlockParts | None:
        if self.input_norm is None or self._mlp_norm is None:
            return None
        attention = (self.input_norm, self.qkv, self.attention_spec, self._output, None)
        return BlockParts(*attention, self._mlp_norm, self._gate_up, self._down, None)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        hidden = self._output(attended, None, hidden)
        return self._down(self._gate_up(hidden, self._mlp_norm), None, hidden)


class EagleNetwork:
    def __init__(
        self,
        config: EagleConfig,
        tensors: Mapping[str, Tensor],
        target: Decoder,
        backend: Backend,
        quantize: bool = False,
    ) -> None:
        """`tensors` must include a head. Without embeddings, it borrows the target's."""
        parts = self._loader = DraftLoader(tensors, backend, config.rms_norm_eps, quantize)
        self.config = config
        self._target = target
        self._embeddings = tensors[EMBEDDINGS].to(backend.device) if EMBEDDINGS in tensors else None
        taps = len(config.aux_boundaries) if config.fc_norm else 0
        self._aux_norms = [parts.norm(f"fc_norm.{tap}") for tap in range(taps)]
        self._input_norm = parts.norm("input_norm")
        self._fc = parts.linear("fc")
        self._hidden_norm = parts.norm("layers.0.hidden_norm")
        self._layers = [_Layer(parts, config, index) for index in range(len(config.windows))]
        self.attention_specs = [layer.attention_spec for layer in self._layers]
        self._final_norm = parts.norm("norm")
        self._head = parts.linear("lm_head")
        self._heads = ResidualHeads(parts, config.parallel_heads, config.parallel_head_layers)
        self._fused = None if self.parts is None else backend.fuse_draft(self.parts)

    @property
    def parts(self) -> DraftParts | None:
        """All that there is to it, if it has the usual shape."""
        config, layer = self.config, self._layers[0].parts
        is_unusual = config.kind != "eagle3" or len(self._layers) > 1 or config.logit_scale != 1
        if is_unusual or config.extra_input_norm or self._input_norm:
            return None
        if not (layer and self._hidden_norm and self._final_norm):
            return None
        entry = ([norm for norm in self._aux_norms if norm], self._fc, self._hidden_norm)
        flags = (config.norm_before_residual, config.norm_output)
        return DraftParts(*entry, layer, self._final_norm, self._head, *flags)

    def embed(self, tokens: Tensor) -> Tensor:
        """`[rows]` to `[rows, hidden_size]`."""
        if self._embeddings is None:
            embeddings = self._target.embed(tokens, self.config.scaled_embeddings)
        else:
            embeddings = self._embeddings.index_select(0, tokens)
        return embeddings.to(self._loader.backend.dtype)

    def combine_hidden_states(self, aux: Tensor) -> Tensor:
        """The target's `[rows, aux layers * its hidden_size]` to `[rows, hidden_size]`."""
        if self.config.kind == "eagle1":
            return aux
        aux = self._loader.normed(aux, self._input_norm)
        if self._aux_norms:
            states = zip(aux.chunk(len(self._aux_norms), dim=1), self._aux_norms, strict=True)
            aux = torch.cat([self._loader.normed(state, norm) for state, norm in states], dim=1)
        return self._fc(aux)

    def __call__(
        self, embeddings: Tensor, hidden: Tensor, attend: Attend, query_rows: Tensor | None = None
    ) -> DraftOutput:
        """One pass. In the last layer, rows other than `query_rows` give only keys and values."""
        hidden, qkv = self._enter(embeddings, hidden)
        for index, layer in enumerate(self._layers):
            if index:
                qkv = layer.qkv(hidden, layer.input_norm)
            if query_rows is not None and layer is self._layers[-1]:
                hidden = hidden.index_select(0, query_rows)
            hidden = layer.finish(hidden, attend(index, qkv))
        normed = self._loader.normed(hidden, self._final_norm)
        return DraftOutput(
            normed if self.config.norm_output else hidden, self._scaled(self._head(normed))
        )

    def extend(
        self, step: Step, cache: KVCache, embeddings: Tensor, aux: Tensor, query_rows: Tensor
    ) -> DraftOutput:
        """Fills the KV cache from the target's aux states. Only `query_rows` have an output."""
        backend = self._loader.backend
        return DraftOutput(*backend.run(self._pass, step, cache, embeddings, aux, query_rows))

    def decode(self, step: Step, cache: KVCache, parents: Tensor) -> DraftOutput:
        """Runs a level of tree nodes, from their parents' states `[rows, hidden_size]`."""
        return DraftOutput(*self._loader.backend.run(self._later_pass, step, cache, parents))

    @cached_property
    def _rotary(self) -> Rotary:
        return draft_rotary(self.config)

    def _later_pass(self, step: Step, cache: KVCache, parents: Tensor) -> DraftOutput:
        return self._pass(step, cache, self.embed(step.tokens), parents, None)

    def _pass(
        self,
        step: Step,
        cache: KVCache,
        embeddings: Tensor,
        states: Tensor,
        query_rows: Tensor | None,
    ) -> DraftOutput:
        """With `query_rows`, the states are the target's."""
        backend, specs = self._loader.backend, self.attention_specs
        rotation = self._rotary(step.rotary_positions, backend.batch_invariant)
        are_aux = query_rows is not None
        if self._fused is not None:
            attention = backend.attention(step, cache, query_rows)
            return DraftOutput(*self._fused(embeddings, states, attention, rotation, are_aux))

        def attend(layer: int, qkv: Tensor) -> Tensor:
            rows = query_rows if layer == len(specs) - 1 else None
            return backend.attention(step, cache, rows)(qkv, layer, specs[layer], rotation)

        hidden = self.combine_hidden_states(states) if are_aux else states
        return self(embeddings, hidden, attend, query_rows)

    def guess_ahead(self, state: Tensor, head: int) -> Tensor:
        """The logits of a parallel head, for the token `head + 1` places after a pass's own."""
        normed = state if self.config.norm_output else self._loader.normed(state, self._final_norm)
        return self._scaled(self._heads(normed, head))

    def _enter(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The first layer's residual stream, and its queries, keys and values."""
        config, normed, first = self.config, self._loader.normed, self._layers[0]
        if config.kind == "eagle1":
            hidden = self._fc(torch.cat([embeddings, hidden], dim=1))
            return hidden, first.qkv(hidden, first.input_norm)
        state = normed(hidden, first.input_norm) if config.extra_input_norm else hidden
        state = normed(state, self._hidden_norm)
        qkv = first.qkv(torch.cat([normed(embeddings, first.input_norm), state], dim=1))
        return state if config.norm_before_residual else hidden, qkv

    def _scaled(self, logits: Tensor) -> Tensor:
        return logits if self.config.logit_scale == 1 else logits * self.config.logit_scale
