"""Tensors that are cut into runs of rows, one for each rank, as FSDP cuts them."""

from dataclasses import dataclass

from torch import Tensor

from tgi_eagle.core.group import ProcessGroup


@dataclass(frozen=True)
class RowShards:
    """The last ranks' shards may be shorter or empty, so shards travel padded."""

    rows: int  # of the whole
    group: ProcessGroup

    def own(self, whole: Tensor) -> Tensor:
        start = self.group.rank * self._longest
        return whole[start : start + self._longest]

    def gather(self, own: Tensor, owner: int) -> Tensor:
        """The whole on rank `owner`, and no rows on the others."""
        parts = self.group.gather(_padded(own, self._longest), owner)
        return parts.flatten(0, 1)[: self.rows]

    def scatter(self, whole: Tensor, own: Tensor, owner: int) -> None:
        """Fills each rank's `own` from the owner's `whole`."""
        parts = []
        if self.group.rank == owner:
            parts = list(
                _padded(whole.to(own), self.group.size * self._longest).split(self._longest)
            )
        received = own.new_empty(self._longest, *own.shape[1:])
        own.copy_(self.group.scatter(parts, received, owner)[: len(own)])

    @property
    def _longest(self) -> int:
        return -(-self.rows // self.group.size)


def _padded(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor.contiguous()
    padded = tensor.new_zeros(rows, *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    return padded
