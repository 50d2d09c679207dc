"""The MLP speculator: each stage mixes a state with one token, and guesses the next."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, cast

from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend
from tgi_eagle.drafts.config import DraftConfig, Few, Shapes
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.base import DraftKind
from tgi_eagle.drafts.kinds.growing import GrowingDrafter, Growth, frontier_tokens
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.drafter import Committed, DraftOutput
from tgi_eagle.speculate.tree_search import Paths

_EPS = 1e-6


class MlpConfig(DraftConfig):
    kind: Literal["mlp"]
    stages: Few
    inner_size: PositiveInt
    tied: bool  # the stages share their weights, but for the first one's projection
    scale_input: bool

    def tensor_shapes(self) -> Shapes:
        inner = self.inner_size
        shapes: Shapes = {"proj.0.weight": (inner, self.target_hidden_size)}
        for stage in range(1, min(2, self.stages) if self.tied else self.stages):
            shapes[f"proj.{stage}.weight"] = (inner, inner)
        for stage in range(1 if self.tied else self.stages):
            shapes[f"emb.{stage}.weight"] = (self.vocab_size, inner)
            shapes[f"head.{stage}.weight"] = (self.draft_vocab_size, inner)
            shapes[f"ln.{stage}.weight"] = shapes[f"ln.{stage}.bias"] = (inner,)
        return shapes


class MlpNetwork:
    def __init__(
        self,
        config: MlpConfig,
        tensors: Mapping[str, Tensor],
        backend: Backend,
        quantize: bool = False,
    ) -> None:
        loader = DraftLoader(tensors, backend, quantize=quantize)
        names = [name.removesuffix(".weight") for name in tensors]
        self._config = config
        self._linears = {n: loader.linear(n) for n in names if n.startswith(("proj.", "head."))}
        self._tables = {
            name: tensor.to(backend.device, backend.dtype if tensor.ndim == 1 else tensor.dtype)
            for name, tensor in tensors.items()
            if name.startswith(("emb.", "ln."))
        }
        # After the last stage, half of the variance still comes from the target's state.
        self._state_weight = 0.5 ** (0.5 / config.stages)
        self._token_weight = math.sqrt((1 - self._state_weight**2) * config.inner_size / 2)

    def __call__(self, state: Tensor, tokens: Tensor, stage: int) -> DraftOutput:
        """Stage 0 takes the target's final state, and each later one the state of the last."""
        tied, tables = self._config.tied, self._tables
        own = 0 if tied else stage
        if stage == 0 and self._config.scale_input:
            state = functional.rms_norm(state, state.shape[1:], eps=_EPS) * 0.5**0.5
        projection = self._linears[f"proj.{min(stage, 1) if tied else stage}"]
        mixed = projection(state) * self._state_weight
        mixed += tables[f"emb.{own}.weight"][tokens].to(mixed.dtype) * self._token_weight
        normed = functional.rms_norm(mixed, mixed.shape[1:], tables[f"ln.{own}.weight"], _EPS)
        state = functional.gelu(normed + tables[f"ln.{own}.bias"])
        return DraftOutput(state, self._linears[f"head.{own}"](state))


class MlpDrafter(GrowingDrafter):
    def __init__(
        self, draft: Draft, target: Target, paths: Paths | None = None, quantize: bool = False
    ) -> None:
        config = cast(MlpConfig, draft.config)
        super().__init__(draft, target, config.stages, paths)
        self._network = MlpNetwork(config, draft.tensors, self._backend, quantize)

    def _draft_extend(self, committed: Sequence[Committed]) -> DraftOutput:
        tokens = [sequence.tokens[start + len(aux)] for sequence, start, aux in committed]
        return self._network(self._newest_states(committed), self._backend.indices(tokens), 0)

    def _descend(self, growths: list[Growth], parents: Tensor, depth: int) -> DraftOutput:
        return self._network(parents, self._backend.indices(frontier_tokens(growths)), depth)


KIND = DraftKind(MlpConfig, MlpDrafter)
