"""Serves a DFlash draft on a GPU: one graph stores the context, and runs and ranks the blocks."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.cuda.graphs import Inputs
from tgi_eagle.drafts.kinds.block_device_drafter import BlockDeviceDrafter
from tgi_eagle.drafts.kinds.dflash.drafter import DFlashDrafter
from tgi_eagle.drafts.kinds.graphed_drafter import AcceptedPaths, GraphShape


class DFlashDeviceDrafter(BlockDeviceDrafter, DFlashDrafter):
    def lookahead(self, nodes: int) -> int:
        """Running ahead, it puts a block after any node of the last tree."""
        return nodes + len(self._masks)

    def suits_graph(self, batch: int, nodes: int) -> bool:
        """It runs a whole block for each sequence, however small the tree."""
        return super().suits_graph(batch, max(nodes, self._config.block_size))

    def _block_logits(
        self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths, depth: int
    ) -> Tensor:
        config, cache, positions = self._config, self._cache, inputs["positions"]
        steps = self._steps(shape, inputs, cache, self.prefix_start)
        context, _ = steps.chains(positions, paths.tokens, paths.lengths)  # its tokens are not read
        self._network.store(context, cache, self._states(inputs, paths.rows))

        anchors = paths.newest(paths.tokens)[:, None]
        tokens = functional.pad(anchors, (0, len(self._masks)), value=config.mask_token_id)
        sizes = inputs["may_grow"] * config.block_size
        blocks, _ = steps.chains(positions + paths.lengths, tokens, sizes)
        rows = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
        guessing_rows = rows.narrow(1, config.first_guess, depth).flatten()
        return self._network.run_blocks(blocks, cache, guessing_rows).view(shape.batch, depth, -1)
