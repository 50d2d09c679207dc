"""The weights that a trainer updates, in float32. `fsdp.py` has those that are sharded."""

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from torch import Tensor

from tgi_eagle.backends.base import Backend
from tgi_eagle.backends.reference import ReferenceBackend
from tgi_eagle.core.group import ProcessGroup

# This rank's share of a loss, from a network that is built of these tensors on this backend.
LossFunction = Callable[[Mapping[str, Tensor], Backend], Tensor]


class TrainedWeights:
    """Every rank of `world` holds them whole. All ranks must make the same calls."""

    def __init__(
        self, tensors: Mapping[str, Tensor], device: torch.device, world: ProcessGroup
    ) -> None:
        self._device, self._world = device, world
        self.own = self._place(tensors)  # what this rank's optimisers update

    def loss(self, function: LossFunction) -> Tensor:
        return function(self.own, self._backend)

    def backward(self, loss: Tensor) -> None:
        """Gives each of `own` its gradient, summed over the ranks."""
        if loss.requires_grad:
            loss.backward()
        for weight in self.own.values():
            weight.grad = self._world.all_reduce(
                torch.zeros_like(weight) if weight.grad is None else weight.grad
            )

    def clip_gradients(self, max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.own.values(), max_norm)

    def whole(self, name: str, own: Tensor) -> Tensor:
        """A weight, or a state of its shape, from each rank's part. Only rank 0 gets it."""
        return own.detach() if self._world.rank == 0 else own.new_empty(0)

    def part(self, whole: Tensor) -> Tensor:
        """What this rank keeps of a weight, or of a state of its shape."""
        return whole

    @cached_property
    def _backend(self) -> Backend:
        return ReferenceBackend(self._device)

    def _place(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.to(self._device, torch.float32, copy=True).requires_grad_()
            for name, tensor in tensors.items()
        }
