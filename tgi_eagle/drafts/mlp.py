"""The MLP speculator: each stage mixes a state with one token, and guesses the next."""

import math
from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.base import Backend
from tgi_eagle.drafts.config import MlpConfig
from tgi_eagle.drafts.loader import DraftLoader
from tgi_eagle.speculate.drafter import DraftOutput

_EPS = 1e-6


class MlpNetwork:
    def __init__(
        self,
        config: MlpConfig,
        tensors: Mapping[str, Tensor],
        backend: Backend,
        quantize: bool = False,
    ) -> None:
        loader, names = (
            DraftLoader(tensors, backend, quantize=quantize),
            [name.removesuffix(".weight") for name in tensors],
        )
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
        mixed = (
            self._linears[f"proj.{min(stage, 1) if tied else stage}"](state) * self._state_weight
        )
        mixed += tables[f"emb.{own}.weight"][tokens].to(mixed.dtype) * self._token_weight
        normed = functional.rms_norm(mixed, mixed.shape[1:], tables[f"ln.{own}.weight"], _EPS)
        state = functional.gelu(normed + tables[f"ln.{own}.bias"])
        return DraftOutput(state, self._linears[f"head.{own}"](state))
