"""A draft's weights and gradients, sharded over the ranks by PyTorch's FSDP.

FSDP gathers a module's weights for as long as it runs, but a draft's network is built from a
mapping of tensors. So each matrix of its layers becomes a module, and the mapping gets a stand-in
with that module's number, which the backend here follows.

The other weights are the root's, and stay gathered for a whole update. They include the heads,
which run once for each piece of the loss, and so not equally often on all ranks.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional

from tgi_eagle.backends.base import Activation, Linear, Projection
from tgi_eagle.backends.reference import (
    Product,
    ReferenceBackend,
    activated,
    gated,
    with_norm_and_residual,
)
from tgi_eagle.backends.weight_types import DenseWeight
from tgi_eagle.core.group import ProcessGroup
from tgi_eagle.train.row_shards import RowShards
from tgi_eagle.train.weights import LossFunction, TrainedWeights

_LAYER_MATRIX = re.compile(r"(fc|layers\.\d+\.(self_attn|mlp)\.\w+_proj)\.weight")


class ShardedWeights(TrainedWeights):
    """`own` has this rank's rows of each. Every rank must run the network, if only on no rows."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        device: torch.device,
        world: ProcessGroup,
        is_mixed: bool,
    ) -> None:
        self.shards = {name: RowShards(len(tensor), world) for name, tensor in tensors.items()}
        self._is_mixed = is_mixed
        super().__init__(tensors, device, world)

    def loss(self, function: LossFunction) -> Tensor:
        loss: Tensor = self._root(function)
        return loss

    def backward(self, loss: Tensor) -> None:
        loss.backward()
        for name, parameter in self._root.by_name().items():
            own = self.own[name]
            own.grad = _local(parameter.grad).view_as(own)
            parameter.grad = None

    def clip_gradients(self, max_norm: float) -> None:
        gradients = [cast(Tensor, own.grad) for own in self.own.values()]
        squared = self._world.all_reduce(nn.utils.get_total_norm(gradients).square())
        nn.utils.clip_grads_with_norm_(self.own.values(), max_norm, squared.sqrt())

    def whole(self, name: str, own: Tensor) -> Tensor:
        return self.shards[name].gather(own.detach(), owner=0).cpu()

    def part(self, whole: Tensor) -> Tensor:
        return RowShards(len(whole), self._world).own(whole)

    def _place(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        mesh = DeviceMesh.from_group(self._world.tensors, self._device.type)
        # Autocast would keep a whole rounded copy of each matrix for the backward pass.
        rounded = MixedPrecisionPolicy(torch.bfloat16 if self._is_mixed else None, torch.float32)
        matrices, others = {}, {}
        for name, tensor in tensors.items():
            weight = nn.Parameter(tensor.to(self._device, torch.float32).contiguous())
            if _LAYER_MATRIX.fullmatch(name):
                matrices[name] = _shard(_Matrix(weight), mesh, rounded)
            else:
                others[name] = weight
        self._root: _Root = _shard(
            _Root(matrices, others, self._device), mesh, MixedPrecisionPolicy()
        )
        parameters = self._root.by_name()
        return {name: _local(parameters[name]) for name in tensors}


def _shard(module: nn.Module, mesh: DeviceMesh, policy: MixedPrecisionPolicy) -> Any:
    sharded = fully_shard(module, mesh=mesh, mp_policy=policy)
    # A rank's loss is its share of the batch's, so gradients are summed, not averaged.
    sharded.set_gradient_divide_factor(1.0)
    sharded.set_force_sum_reduction_for_comms(True)
    return sharded


def _local(sharded: Tensor | None) -> Tensor:
    """This rank's rows, in FSDP's own memory."""
    assert isinstance(sharded, DTensor)
    return sharded.to_local().detach()


class _Matrix(nn.Module):
    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, rows: Tensor) -> Tensor:
        # Autograd would hold the whole gradient until it had been through every unrolled step.
        # With a leaf for each use, FSDP gets each step's at once, and shards it.
        gathered, leaf = self.weight, self.weight.detach().requires_grad_()

        def hand_over(leaf: Tensor) -> None:
            assert leaf.grad is not None
            gradient, leaf.grad = leaf.grad.to(gathered.grad_dtype or leaf.dtype), None
            gathered.grad = gradient if gathered.grad is None else gathered.grad + gradient

        leaf.register_post_accumulate_grad_hook(hand_over)
        return functional.linear(rows, leaf)


class _Root(nn.Module):
    def __init__(
        self, matrices: dict[str, _Matrix], others: dict[str, nn.Parameter], device: torch.device
    ) -> None:
        super().__init__()
        self.matrices = nn.ModuleList(matrices.values())
        self.others = nn.ParameterList(others.values())
        self._names = [*matrices, *others]
        self._stand_ins = {name: torch.tensor([[number]]) for number, name in enumerate(matrices)}
        self._backend = _ModuleBackend(list(matrices.values()), device)

    def by_name(self) -> dict[str, Tensor]:
        weights = [*self.matrices.parameters(), *self.others]
        return dict(zip(self._names, weights, strict=True))

    def forward(self, function: LossFunction) -> Tensor:
        loss = function(self.by_name() | self._stand_ins, self._backend)
        # FSDP reduces only the weights that have a gradient, and the ranks must agree on those.
        return loss + sum(weight[:0].sum() for weight in self.others)


class _ModuleBackend(ReferenceBackend):
    def __init__(self, matrices: Sequence[_Matrix], device: torch.device) -> None:
        super().__init__(device)
        self._matrices = matrices

    def linear(self, projection: Projection, activation: Activation | None = None) -> Linear:
        if (product := self._product(projection)) is None:
            return super().linear(projection, activation)
        return with_norm_and_residual(activated(product, activation))

    def gated_linear(self, gate_up: Projection, activation: Activation) -> Linear:
        if (product := self._product(gate_up)) is None:
            return super().gated_linear(gate_up, activation)
        return with_norm_and_residual(gated(product, activation))

    def _product(self, projection: Projection) -> Product | None:
        """None unless its weight is one stand-in, or several that were stacked."""
        weight, bias = projection.weight, projection.bias
        if not isinstance(weight, DenseWeight) or weight.values.is_floating_point():
            return None
        matrices = [self._matrices[number] for number in weight.values.flatten().tolist()]

        def product(rows: Tensor, lora_rows: Tensor | None) -> Tensor:
            result = torch.cat([matrix(rows) for matrix in matrices], dim=1)
            return result if bias is None else result + bias.to(result)

        return product
