"""Serves a P-EAGLE draft on a GPU: the accepted rows and the masks after them are one pass."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_eagle.backends.cuda.graphs import Inputs
from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.drafts.kinds.block_device_drafter import BlockDeviceDrafter
from tgi_eagle.drafts.kinds.graphed_drafter import AcceptedPaths, GraphShape
from tgi_eagle.drafts.kinds.peagle.drafter import PEagleDrafter
from tgi_eagle.inputs.prompt import Prompt


class PEagleDeviceDrafter(BlockDeviceDrafter, PEagleDrafter):
    def lookahead(self, nodes: int) -> int:
        """Masks follow any node of the last tree, and are as many as the batch's largest needs."""
        return nodes + self.max_depth - 1

    def _rotary_layout(self, prompt: Prompt) -> RotaryLayout:
        return self._config.rotary_layout(prompt)

    def _block_logits(
        self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths, depth: int
    ) -> Tensor:
        network, masks = self._network, depth - 1
        tokens, rows = (functional.pad(each, (0, masks)) for each in (paths.tokens, paths.rows))
        offsets = torch.arange(tokens.shape[1], device=tokens.device)
        is_mask = offsets >= paths.lengths[:, None]
        tokens = tokens.masked_fill(is_mask, self._config.mask_token_id)
        states = self._mask_state.where(is_mask.view(-1, 1), self._states(inputs, rows))

        steps = self._steps(shape, inputs, self._cache, self.prefix_start)
        lengths = paths.lengths + inputs["may_grow"] * masks
        step, last_rows = steps.chains(inputs["positions"] + 1, tokens, lengths)
        newest_rows = last_rows - inputs["may_grow"] * masks
        guessing_rows = (newest_rows[:, None] + offsets[:depth]).flatten()
        embeddings = network.embed(step.tokens)
        output = network.extend(step, self._cache, embeddings, states, guessing_rows)
        return output.logits.view(shape.batch, depth, -1)
