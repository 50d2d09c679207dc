"""The EAGLE-3 network, shared by the server and the trainer.

Row i pairs the target's aux states at position i with token i + 1, and predicts token i + 2.
Attention is left to the caller, between `project` and `finish`: the server's is paged, and the
trainer's is unrolled over whole sequences.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tgi_eagle.backends.base import AttentionSpec, Backend, Norm, Projection
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.layers.rotary import Rotary, plain_frequencies
from tgi_eagle.layers.weights import stacked


class Eagle3Network:
    def __init__(
        self, config: DraftConfig, tensors: Mapping[str, Tensor], head: Tensor, backend: Backend
    ) -> None:
        """`tensors` are those of `config.tensor_shapes`; `head` is `[draft vocab, hidden]`."""

        def norm(name: str) -> Norm:
            return Norm(tensors[f"{name}.weight"].float(), config.rms_norm_eps)

        def projection(name: str) -> Projection:
            return Projection(tensors[f"{name}.weight"])

        self.config = config
        self.rotary = Rotary(
            plain_frequencies(config.rope_theta, config.head_dim), config.mrope_section
        )
        self.attention_spec = AttentionSpec(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            scale=config.head_dim**-0.5,
        )
        self._backend = backend
        taps = len(config.aux_boundaries) if config.fc_norm else 0
        self._aux_norms = [norm(f"fc_norm.{tap}") for tap in range(taps)]
        self._embedding_norm = norm("layers.0.input_layernorm")
        self._hidden_norm = norm("layers.0.hidden_norm")
        self._mlp_norm = norm("layers.0.post_attention_layernorm")
        self._final_norm = norm("norm")
        self._fc = backend.linear(projection("fc"))
        self._qkv = backend.linear(
            stacked([projection(f"layers.0.self_attn.{name}_proj") for name in "qkv"])
        )
        self._output = backend.linear(projection("layers.0.self_attn.o_proj"))
        self._gate_up = backend.gated_linear(
            projection("layers.0.mlp.gate_proj"), projection("layers.0.mlp.up_proj"), "silu"
        )
        self._down = backend.linear(projection("layers.0.mlp.down_proj"))
        self._head = backend.linear(Projection(head))

    def fuse(self, aux: Tensor) -> Tensor:
        """The target's `[rows, boundaries * hidden]` to the draft's `[rows, hidden]`."""
        if self._aux_norms:
            states = zip(aux.chunk(len(self._aux_norms), dim=1), self._aux_norms, strict=True)
            aux = torch.cat([self._backend.rms_norm(s.contiguous(), n) for s, n in states], dim=1)
        return self._fc(aux)

    def project(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        """Two `[rows, hidden]` to queries, keys and values, side by side."""
        embeddings = self._backend.rms_norm(embeddings, self._embedding_norm)
        hidden = self._backend.rms_norm(hidden, self._hidden_norm)
        return self._qkv(torch.cat([embeddings, hidden], dim=1))

    def finish(self, hidden: Tensor, attended: Tensor) -> tuple[Tensor, Tensor]:
        """The next step's `[rows, hidden]`, and logits `[rows, draft vocab]`."""
        hidden = self._output(attended, None, hidden)
        hidden = self._down(self._gate_up(hidden, self._mlp_norm), None, hidden)
        normed = self._backend.rms_norm(hidden, self._final_norm)
        return normed if self.config.norm_output else hidden, self._head(normed)
