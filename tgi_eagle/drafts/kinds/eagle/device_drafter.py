"""Serves an EAGLE draft on a GPU, where one graph holds every level of the trees."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tgi_eagle.backends.cuda.graphs import Inputs, Outputs
from tgi_eagle.core.step import RotaryLayout
from tgi_eagle.drafts.kinds.device_steps import DeviceSteps
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.drafts.kinds.graphed_drafter import (
    AcceptedPaths,
    GraphedDrafter,
    GraphShape,
    widest_table,
)
from tgi_eagle.drafts.kinds.growing import root_output
from tgi_eagle.inputs.prompt import Prompt
from tgi_eagle.speculate.device_drafter import VerifiedTree
from tgi_eagle.speculate.device_search import (
    MAX_DEVICE_EXPANDED,
    Ranked,
    SearchShape,
    grow_on_device,
)
from tgi_eagle.speculate.drafter import DraftOutput, TreeBudget
from tgi_eagle.speculate.proposal import Proposal


class EagleDeviceDrafter(GraphedDrafter, EagleDrafter):
    def lookahead(self, nodes: int) -> int:
        """Running ahead, it grows a tree below any node of the last."""
        return nodes + MAX_DEVICE_EXPANDED

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        """After `extend`, with no graph, and for trees of one size."""
        trees = [VerifiedTree(b.sequence, 0, 0, len(b.sequence.tokens) - 1, True) for b in budgets]
        nodes = min(budget.nodes for budget in budgets)
        shape = GraphShape(len(trees), nodes, widest_table(trees))
        inputs = self._upload(trees, shape)
        outputs = [root_output(budget.sequence) for budget in budgets]
        roots = DraftOutput(*(torch.stack(parts) for parts in zip(*outputs, strict=True)))
        steps = self._steps(shape, inputs, self._cache, self.prefix_start)
        grown = self._search_levels(shape, inputs, steps, roots, inputs["positions"])
        return self._proposal(grown, shape, len(trees))

    def _rotary_layout(self, prompt: Prompt) -> RotaryLayout:
        return self._config.rotary_layout(prompt)

    def _search_shape(self, nodes: int) -> SearchShape:
        return SearchShape.of(nodes, len(self._token_list), self.max_depth)

    def _extend_and_grow(self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths) -> Outputs:
        steps, network = self._steps(shape, inputs, self._cache, self.prefix_start), self._network
        step, last_rows = steps.chains(inputs["positions"] + 1, paths.tokens, paths.lengths)
        states = self._states(inputs, paths.rows)
        roots = network.extend(step, self._cache, network.embed(step.tokens), states, last_rows)
        return self._search_levels(shape, inputs, steps, roots, inputs["positions"] + paths.lengths)

    def _search_levels(
        self,
        shape: GraphShape,
        inputs: Inputs,
        steps: DeviceSteps,
        roots: DraftOutput,
        root_positions: Tensor,
    ) -> Outputs:
        search, states = self._search_shape(shape.nodes), roots.state
        passes = min(search.levels, self.max_depth - self._config.parallel_heads)
        width = max(search.widths, default=1)
        levels = steps.levels(root_positions, inputs["may_grow"], passes - 1, width)
        each = torch.arange(shape.batch, device=states.device)[:, None]

        def expand(depth: int, tokens: Tensor, above: Tensor) -> Ranked:
            nonlocal states
            states = states.unflatten(0, (shape.batch, -1))[each, above].flatten(0, 1)
            if depth < passes:
                states, logits = self._run_nodes(levels.next_step(tokens, above), states)
            else:  # the parallel heads guess on from each node of the last pass
                logits = self._network.guess_ahead(states, depth - passes)
            return self._rank(logits, inputs, root_positions, depth + 1, search.children)

        ranked = self._rank(roots.logits, inputs, root_positions, 1, search.children)
        return grow_on_device(search, ranked, expand)
