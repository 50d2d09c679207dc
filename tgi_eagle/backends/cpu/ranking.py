"""Top-k log-probabilities and Gumbel noise in one call each, where PyTorch takes several."""

from ctypes import c_float, c_int64

import torch
from torch import Tensor

from tgi_eagle.backends.cpu.library import Kernels, address
from tgi_eagle.core.noise import position_key
from tgi_eagle.core.ranking import LogitsOps

_MAX_K = 512  # the kernel sorts by insertion


class CpuLogitsOps(LogitsOps):
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels

    def top_k_logprobs(
        self, logits: Tensor, count: int, temperature: float = 1.0
    ) -> list[tuple[int, float]]:
        size = logits.shape[0]
        if not (count := min(count, size)):
            return []
        if count > _MAX_K:
            return super().top_k_logprobs(logits, count, temperature)
        indices, logprobs = (c_int64 * count)(), (c_float * count)()
        found = self._kernels.top_k_logprobs(
            address(logits, size), size, temperature, count, indices, logprobs
        )
        return list(zip(indices[:found], logprobs[:found], strict=True))

    def add_gumbel_noise(
        self, logits: Tensor, temperature: float, seed: int, position: int, token_ids: Tensor | None
    ) -> Tensor:
        size = logits.shape[0]
        out = logits.new_empty(size)
        ids = None if token_ids is None else address(token_ids, size, dtype=torch.int64)
        key = position_key(seed, position)
        self._kernels.add_gumbel_noise(
            address(logits, size), size, temperature, key, ids, out.data_ptr()
        )
        return out
