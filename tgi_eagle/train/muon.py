"""The Muon optimiser, which multiplies in float32 unless it runs under autocast.

`torch.optim.Muon` orthogonalises in bfloat16, which most CPUs multiply many times more slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    """Every rank of `world` has the same gradients, and orthogonalises a share of the matrices."""

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        world: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self._world = world

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            matrices = group["params"]
            costs = [matrix.numel() * min(matrix.shape) for matrix in matrices]
            for matrix, owner in zip(matrices, self._world.share_out(costs), strict=True):
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
                # The update takes the gradient's place, which saves a copy of the weights.
                if owner == self._world.rank:
                    matrix.grad.copy_(_orthogonalised(matrix.grad.lerp(momentum, _MOMENTUM)))
                else:
                    matrix.grad.zero_()
            for matrix in matrices:
                # This gives the update the size of AdamW's, so one learning rate serves both.
                size = 0.2 * max(matrix.shape) ** 0.5
                matrix.data.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.data.add_(self._world.all_reduce(matrix.grad), alpha=-group["lr"] * size)


def _orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    linear, cubic, quintic = _NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix
