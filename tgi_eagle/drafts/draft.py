"""A draft's settings and tensors, whatever layout they were read from."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from tgi_eagle.drafts.config import HEAD, DraftConfig
from tgi_eagle.loading.stored import StoredModel


@dataclass(frozen=True)
class Draft:
    config: DraftConfig
    tensors: dict[str, Tensor]
    token_ids: Tensor  # [draft vocab], the target's id for each of the draft's
    layout: str = "tgi-eagle"
    assumptions: list[str] = field(default_factory=list)  # what its files left open

    def tensors_with_head(self, target: StoredModel) -> dict[str, Tensor]:
        """A draft without a head borrows rows of the target's."""
        if HEAD in self.tensors or HEAD not in self.config.optional_shapes():
            return self.tensors
        return {**self.tensors, HEAD: target.read_head(self.token_ids)}

    def offsets(self) -> Tensor:
        """`d2t`, as every format stores the token ids."""
        return self.token_ids - torch.arange(len(self.token_ids))
