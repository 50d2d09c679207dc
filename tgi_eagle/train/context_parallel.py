"""Context parallelism: ranks take turns at a batch's rows, and share only their keys and values."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tgi_eagle.core.group import ProcessGroup

# Short turns give each rank as many early rows as late ones, and as many of the answers'. Within
# one, the guesses of neighbouring rows share their teachers.
_STRIPE_ROWS = 16


@dataclass(frozen=True)
class RowSplit:
    rows: int
    group: ProcessGroup

    def owns(self, rows: Tensor) -> Tensor:
        return rows // _STRIPE_ROWS % self.group.size == self.group.rank

    @cached_property
    def own(self) -> Tensor:
        """This rank's rows, ascending."""
        every = torch.arange(self.rows)
        return every[self.owns(every)]

    def gather(self, own: Tensor) -> Tensor:
        """From `[own rows, ...]` to `[rows, ...]`. Every rank must go back through it too."""
        if self.group.size == 1:
            return own
        spread = own.new_zeros(self.rows, *own.shape[1:])
        whole: Tensor = _AllReduce.apply(
            spread.index_copy(0, self.own.to(own.device), own), self.group
        )
        return whole


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, part: Tensor, group: ProcessGroup) -> Tensor:
        context.group = group
        return group.all_reduce(part.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        own = gradients[0].clone(memory_format=torch.contiguous_format)
        return context.group.all_reduce(own), None
