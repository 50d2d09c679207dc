"""Serves a Medusa draft on a GPU, in one graph."""

import torch
from torch import Tensor

from tgi_eagle.backends.cuda.graphs import Inputs
from tgi_eagle.drafts.kinds.block_device_drafter import BlockDeviceDrafter
from tgi_eagle.drafts.kinds.graphed_drafter import AcceptedPaths, GraphShape
from tgi_eagle.drafts.kinds.medusa.drafter import MedusaDrafter


class MedusaDeviceDrafter(BlockDeviceDrafter, MedusaDrafter):
    def _block_logits(
        self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths, depth: int
    ) -> Tensor:
        states = self._states(inputs, paths.newest(paths.rows))
        return torch.stack([self._heads(states, head) for head in range(depth)], dim=1)
