"""The EAGLE networks, shared by the server and the trainer.

Row i pairs the target's states at position i with token i + 1, and predicts token i + 2. EAGLE-3
combines several states, and gives attention the token's embedding beside them. EAGLE-1 combines one
state with the embedding. The server's attention is paged, and the trainer brings an unrolled one.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from operator import attrgetter

from torch import Tensor

from tgi_eagle.backends.base import Backend, Pass
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.step import Step
from tgi_eagle.drafts.kinds.eagle.config import EagleConfig
from tgi_eagle.drafts.kinds.transformer import Attend, Embeddings, load_layer
from tgi_eagle.drafts.loader import DraftLoader, ResidualHeads
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.layers.decoder_layer import LayerInput
from tgi_eagle.layers.rotary import Rotary
from tgi_eagle.speculate.drafter import DraftOutput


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
        loader = DraftLoader(tensors, backend, config.rms_norm_eps, quantize)
        self.config = config
        self.backend, self._normed = backend, loader.normed
        self.embed = Embeddings(loader, target, config.scaled_embeddings)
        aux_norms = len(config.aux_layer_ids) if config.fc_norm else 0
        self._aux_norms = [loader.norm(f"fc_norm.{index}") for index in range(aux_norms)]
        self._input_norm = loader.norm("input_norm")
        self._fc = loader.linear("fc")
        self._embedding_norm = loader.norm("layers.0.input_layernorm")
        self._hidden_norm = loader.norm("layers.0.hidden_norm")
        self._layers = []
        for index in range(len(config.windows)):
            # In EAGLE-3's first layer, the stored input norm is that of the embeddings alone.
            has_norm = index > 0 or config.kind == "eagle1"
            input_norm = loader.norm(f"layers.{index}.input_layernorm") if has_norm else None
            self._layers.append(load_layer(loader, config, index, input_norm))
        self.attention_specs = [layer.attention for layer in self._layers]
        self._final_norm = loader.norm("norm")
        self._head = loader.linear("lm_head")
        self._heads = ResidualHeads(loader, config.parallel_heads, config.parallel_head_layers)

    def combine_hidden_states(self, aux: Tensor) -> Tensor:
        """The target's `[rows, aux layers * its hidden_size]` to `[rows, hidden_size]`."""
        if self.config.kind == "eagle1":
            return aux
        aux = self._normed(aux, self._input_norm)
        if self._aux_norms:
            width, states = self.config.target_hidden_size, []
            for index, norm in enumerate(self._aux_norms):
                state = self.backend.columns(aux, index * width, (index + 1) * width)
                states.append(self._normed(state, norm))
            aux = self.backend.concat(states)
        return self._fc(aux)

    def __call__(
        self, embeddings: Tensor, hidden: Tensor, attend: Attend, query_rows: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One pass: the state for the next, and the normed one for `logits`.

        In the last layer, rows other than `query_rows` give only keys and values.
        """
        rows, residual = self._first_layer_inputs(embeddings, hidden)
        first_norm, *next_norms = [*(layer.input_norm for layer in self._layers), self._final_norm]
        given = LayerInput(residual, rows, first_norm)
        for index, layer in enumerate(self._layers):
            if query_rows is not None and layer is self._layers[-1]:
                given = given._replace(residual=self.backend.take(given.residual, query_rows))
            given = layer(given, partial(attend, index), next_norms[index])
        normed = self._normed(given.rows, given.norm)
        return normed if self.config.norm_output else given.residual, normed

    def logits(self, normed: Tensor) -> Tensor:
        return self._scaled(self._head(normed))

    def extend(
        self, step: Step, cache: KVCache, embeddings: Tensor, aux: Tensor, query_rows: Tensor
    ) -> DraftOutput:
        """Fills the KV cache from the target's aux states. Only `query_rows` have an output."""
        state, logits = self._recorded_extend(step, cache, embeddings, aux, query_rows)
        return DraftOutput(state, logits)

    def decode(self, step: Step, cache: KVCache, parents: Tensor) -> DraftOutput:
        """Runs a level of tree nodes, from their parents' states `[rows, hidden_size]`."""
        state, logits = self._recorded_decode(step, cache, parents)
        return DraftOutput(state, logits)

    def guess_ahead(self, state: Tensor, head: int) -> Tensor:
        """The logits of a parallel head, for the token `head + 1` places after a pass's own."""
        normed = state if self.config.norm_output else self._normed(state, self._final_norm)
        return self._scaled(self._heads(normed, head))

    # These are made on demand, since the trainer builds a network for each update and uses none.

    @cached_property
    def _rotary(self) -> Rotary:
        return self.config.rotary()

    @cached_property
    def _recorded_extend(self) -> Pass:
        return self.backend.record(self._extend)

    @cached_property
    def _recorded_decode(self) -> Pass:
        return self.backend.record(self._decode)

    def _extend(
        self, step: Step, cache: KVCache, embeddings: Tensor, aux: Tensor, query_rows: Tensor
    ) -> DraftOutput:
        attend = self._paged_attention(step, cache, query_rows)
        state, normed = self(embeddings, self.combine_hidden_states(aux), attend, query_rows)
        return DraftOutput(state, self.logits(normed))

    def _decode(self, step: Step, cache: KVCache, parents: Tensor) -> DraftOutput:
        embeddings = self.embed(self.backend.eager(attrgetter("tokens"), step))
        state, normed = self(embeddings, parents, self._paged_attention(step, cache, None))
        return DraftOutput(state, self.logits(normed))

    def _paged_attention(self, step: Step, cache: KVCache, query_rows: Tensor | None) -> Attend:
        backend, specs = self.backend, self.attention_specs
        rotation = self._rotary.for_step(step, backend)
        earlier = last = backend.attention(step, cache, query_rows)
        if query_rows is not None and len(specs) > 1:
            earlier = backend.attention(step, cache)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            attention = last if layer == len(specs) - 1 else earlier
            return attention(qkv, layer, specs[layer], rotation)

        return attend

    def _first_layer_inputs(self, embeddings: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """What the first layer's attention reads, and its residual stream."""
        config, backend = self.config, self.backend
        if config.kind == "eagle1":
            hidden = self._fc(backend.concat([embeddings, hidden]))
            return hidden, hidden
        state = self._normed(hidden, self._embedding_norm) if config.extra_input_norm else hidden
        state = self._normed(state, self._hidden_norm)
        both = backend.concat([self._normed(embeddings, self._embedding_norm), state])
        return both, state if config.norm_before_residual else hidden

    def _scaled(self, logits: Tensor) -> Tensor:
        factor = self.config.logit_scale
        return logits if factor == 1 else self.backend.scale(logits, factor)
