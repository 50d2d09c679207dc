"""The Muon optimiser, which multiplies in float32 unless it runs under autocast.

`torch.optim.Muon` orthogonalises in bfloat16, which most CPUs multiply many times more slowly.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.core.group import SINGLE_PROCESS, ProcessGroup
from tgi_eagle.train.row_shards import RowShards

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
        (group,) = self.param_groups
        matrices = group["params"]
        # The update takes the gradient's place, which saves a copy of the weights.
        for matrix in matrices:
            if "momentum" not in self.state[matrix]:
                self.state[matrix]["momentum"] = torch.zeros_like(matrix)
            momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - _MOMENTUM)
            matrix.grad.lerp_(momentum, _MOMENTUM)
        shapes = self._whole_shapes(matrices)
        costs = [rows * columns * min(rows, columns) for rows, columns in shapes]
        self._orthogonalise([matrix.grad for matrix in matrices], costs)
        for matrix, shape in zip(matrices, shapes, strict=True):
            # This gives the update the size of AdamW's, so one learning rate serves both.
            size = 0.2 * max(shape) ** 0.5
            matrix.data.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.data.add_(matrix.grad, alpha=-group["lr"] * size)

    def _whole_shapes(self, matrices: list[Tensor]) -> list[tuple[int, ...]]:
        return [matrix.shape for matrix in matrices]

    def _orthogonalise(self, updates: list[Tensor], costs: list[int]) -> None:
        for update, owner in zip(updates, self._world.share_out(costs), strict=True):
            if owner == self._world.rank:
                update.copy_(_orthogonalised(update))
            else:
                update.zero_()
        for update in updates:
            self._world.all_reduce(update)


class ShardedMuon(Muon):
    """Each rank has some rows of every matrix, and gathers one whole update at a time."""

    def __init__(
        self,
        matrices: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        world: ProcessGroup,
        shards: Sequence[RowShards],  # for each matrix
    ) -> None:
        super().__init__(matrices, lr, weight_decay, world)
        self._shards = shards

    def _whole_shapes(self, matrices: list[Tensor]) -> list[tuple[int, ...]]:
        return [(each.rows, own.shape[1]) for each, own in zip(self._shards, matrices, strict=True)]

    def _orthogonalise(self, updates: list[Tensor], costs: list[int]) -> None:
        """In each round, the ranks work on matrices of about the same cost."""
        rank, size = self._world.rank, self._world.size
        order = sorted(range(len(costs)), key=lambda index: -costs[index])
        for start in range(0, len(order), size):
            by_owner = [(self._shards[i], updates[i]) for i in order[start : start + size]]
            wholes = [shards.gather(own, owner) for owner, (shards, own) in enumerate(by_owner)]
            if rank < len(wholes):
                wholes[rank] = _orthogonalised(wholes[rank])
            for owner, (shards, own) in enumerate(by_owner):
                shards.scatter(wholes[owner], own, owner)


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
