"""Serves an EAGLE draft on a GPU: one graph takes in the accepted tokens and grows the next trees.

The host sends a few numbers and the pages of each sequence. The device builds every step from them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.graphs import Graphs, Inputs, Outputs, bucket, page_table_of
from tgi_eagle.backends.cuda.kernels.ranking import top_children
from tgi_eagle.backends.cuda.kernels.trees import follow_paths
from tgi_eagle.backends.cuda.recorder import Recorder
from tgi_eagle.core.noise import seed_key
from tgi_eagle.core.options import MAX_GRAPH_ROWS
from tgi_eagle.core.step import page_lists
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.drafts.kinds.eagle.device_steps import DeviceSteps
from tgi_eagle.drafts.kinds.eagle.drafter import EagleDrafter
from tgi_eagle.drafts.kinds.growing import root_output
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.device_drafter import DeviceDrafter, VerifiedRows, VerifiedTree
from tgi_eagle.speculate.device_search import (
    MAX_DEVICE_EXPANDED,
    SearchShape,
    grow_on_device,
)
from tgi_eagle.speculate.drafter import Committed, DraftOutput, TreeBudget
from tgi_eagle.speculate.proposal import Proposal

_FREE_ROWS = 16  # a pass of this many costs no more than one of a single row
_FIELDS = ("first_rows", "sizes", "positions", "rotary_offsets", "may_grow", "seed_keys")


class _Shape(NamedTuple):
    batch: int
    nodes: int
    pages: int  # the width of the page table


class EagleDeviceDrafter(EagleDrafter, DeviceDrafter):
    def __init__(self, draft: Draft, target: Target, quantize: bool = False) -> None:
        super().__init__(draft, target, None, quantize)
        self._device_token_ids = draft.token_ids.to(target.backend.device)
        self._aux_width = len(self.aux_layer_ids) * target.spec.hidden_size
        self._graphs: Graphs[_Shape] | None = None
        self._shapes: dict[int, dict[int, _Shape]] = {}  # the captured ones, by nodes and batch

    def lookahead(self, nodes: int) -> int:
        """Running ahead, it grows a tree below any node of the last."""
        return nodes + MAX_DEVICE_EXPANDED

    def capture(
        self,
        recorder: Recorder,
        batch_sizes: Sequence[int],
        tree_sizes: Sequence[int],
        rows: int,
        pages: int,
    ) -> None:
        most, device = max(batch_sizes), self._backend.device
        words = transfer.packed_words(self._arrays([], most)) + (most + 1) * (pages + 1)
        packed = torch.zeros(words, dtype=torch.int64, device=device)
        self._graphs = Graphs(recorder, packed, self._blank_rows(max(rows, _FREE_ROWS)))
        for size in sorted(tree_sizes, reverse=True):
            for batch in sorted(batch_sizes, reverse=True):
                if batch * size <= MAX_GRAPH_ROWS:
                    shape = _Shape(batch, size, pages)
                    self._graphs.capture(self._run, shape, self._arrays([], batch))
                    self._shapes.setdefault(size, {})[batch] = shape

    def drop_graphs(self) -> None:
        self._graphs, self._shapes = None, {}

    def run_on_padding(self, batch: int, nodes: int) -> None:
        self._launch([], self._blank_rows(1), batch, nodes)

    def newest_rows(self, batch: int, nodes: int) -> int:
        shape = self._graph_shape(batch, nodes)
        return self._longest_path(shape or _Shape(batch, nodes, pages=0))

    def propose(self, budgets: Sequence[TreeBudget]) -> Proposal:
        """After `extend`, with no graph, and for trees of one size."""
        trees = [VerifiedTree(b.sequence, 0, 0, len(b.sequence.tokens) - 1, True) for b in budgets]
        shape = _Shape(len(trees), min(budget.nodes for budget in budgets), _widest(trees))
        inputs = self._upload(trees, shape)
        outputs = [root_output(budget.sequence) for budget in budgets]
        roots = DraftOutput(*(torch.stack(parts) for parts in zip(*outputs, strict=True)))
        steps = self._steps(shape, inputs)
        grown = self._search_levels(shape, inputs, steps, roots, inputs["positions"])
        return self._proposal(grown, shape, len(trees))

    def extend_and_propose(
        self, committed: Sequence[Committed], budgets: Sequence[TreeBudget]
    ) -> Proposal:
        """Known tokens are given as a chain that the target has followed to its end."""
        trees = []
        links: list[tuple[int, int, int]] = []
        for sequence, start, aux in committed:
            first, tokens = len(links), sequence.tokens[start : start + len(aux) + 1]
            trees.append(VerifiedTree(sequence, first, len(aux), start, may_grow=True))
            links += [(tokens[i], first + i - 1, tokens[i + 1]) for i in range(len(aux))]
        rows = {
            "links": self._backend.upload(torch.from_numpy(np.array(links, np.int64))),
            "aux": torch.cat([item.aux for item in committed]),
        }
        return self._launch(trees, rows, len(trees), max(budget.nodes for budget in budgets))

    def propose_ahead(self, verified: VerifiedRows, nodes: int) -> Proposal:
        rows = {"links": verified.links, "aux": verified.aux}
        return self._launch(verified.trees, rows, len(verified.trees), nodes)

    def _launch(
        self, trees: Sequence[VerifiedTree], rows: Inputs, batch: int, nodes: int
    ) -> Proposal:
        shape = self._graph_shape(batch, nodes)
        if shape is not None and self._graphs is not None:
            arrays = self._arrays(trees, shape.batch)
            if self._graphs.fits(arrays, rows, spare_words=shape.pages):
                return self._proposal(self._graphs.replay(shape, arrays, rows), shape, len(trees))
        self.ran_eagerly = True
        shape = (shape or _Shape(batch, nodes, 0))._replace(pages=_widest(trees))
        outputs = self._run(shape, self._upload(trees, shape) | dict(rows))
        return self._proposal(outputs, shape, len(trees))

    def _upload(self, trees: Sequence[VerifiedTree], shape: _Shape) -> dict[str, Tensor]:
        return transfer.upload(self._arrays(trees, shape.batch), self._backend.device, shape.pages)

    def _graph_shape(self, batch: int, nodes: int) -> _Shape | None:
        by_batch = self._shapes.get(bucket(nodes, self._shapes) or 0, {})
        return by_batch.get(bucket(batch, by_batch) or 0)

    def _arrays(self, trees: Sequence[VerifiedTree], batch: int) -> transfer.Arrays:
        """Each is `[batch]`, but for the heap. A padding sequence has no rows and grows no tree."""
        table, temperatures = np.zeros((len(_FIELDS), batch), np.int64), np.zeros(batch)
        for index, (sequence, first_row, rows, position, may_grow) in enumerate(trees):
            # From the prompt's end on, rotary positions run along with logical ones.
            offset = self._config.rotary_layout(sequence.prompt)(position + 1)[0] - (position + 1)
            key = 0
            if sequence.noise is not None:
                key, temperatures[index] = seed_key(sequence.noise.seed), sequence.noise.temperature
            table[:, index] = first_row, rows, position, offset, may_grow, key
        starts, pages = page_lists([tree.sequence.table for tree in trees], batch)
        fields = dict(zip(_FIELDS, table, strict=True))
        return fields | {"temperatures": temperatures, "page_starts": starts, "heap": pages}

    def _blank_rows(self, rows: int) -> Inputs:
        device = self._backend.device
        return {
            "links": torch.zeros(rows, 3, dtype=torch.int64, device=device),
            "aux": torch.zeros(rows, self._aux_width, dtype=self._backend.dtype, device=device),
        }

    def _proposal(self, outputs: Outputs, shape: _Shape, trees: int) -> Proposal:
        tokens, parents, logprobs = outputs
        counts = [self._search_shape(shape).nodes] * trees
        return Proposal(tokens, parents, logprobs, counts, is_async=True)

    def _search_shape(self, shape: _Shape) -> SearchShape:
        return SearchShape.of(shape.nodes, len(self._token_list))

    def _longest_path(self, shape: _Shape) -> int:
        """Room for a whole branch of the draft's own, and at small batches for lookup's too."""
        return max(self._search_shape(shape).levels + 1, _FREE_ROWS // shape.batch)

    # From here on is what a graph holds.

    def _run(self, shape: _Shape, inputs: Inputs) -> Outputs:
        steps, network = self._steps(shape, inputs), self._network
        rows, tokens, lengths = follow_paths(
            inputs["links"], inputs["first_rows"], inputs["sizes"], self._longest_path(shape)
        )
        step, last_rows = steps.chains(inputs["positions"] + 1, tokens, lengths)
        states = self._normed(inputs["aux"].index_select(0, rows.flatten()))
        roots = network.extend(step, self._cache, network.embed(step.tokens), states, last_rows)
        return self._search_levels(shape, inputs, steps, roots, inputs["positions"] + lengths)

    def _steps(self, shape: _Shape, inputs: Inputs) -> DeviceSteps:
        page_size = self._backend.page_size
        table = page_table_of(inputs, shape.pages, self._cache, page_size)
        return DeviceSteps(table, inputs["rotary_offsets"], page_size, self._cache.spare_slot)

    def _search_levels(
        self,
        shape: _Shape,
        inputs: Inputs,
        steps: DeviceSteps,
        roots: DraftOutput,
        root_positions: Tensor,
    ) -> Outputs:
        search = self._search_shape(shape)
        levels = steps.levels(root_positions, inputs["may_grow"], search.levels - 1, search.width)

        def rank(logits: Tensor, depth: int) -> tuple[Tensor, Tensor]:
            return top_children(
                logits,
                self._device_token_ids,
                inputs["seed_keys"],
                inputs["temperatures"],
                root_positions,
                depth,
                search.children,
                tuning.SHARPNESS,
            )

        def expand(tokens: Tensor, above: Tensor, states: Tensor) -> DraftOutput:
            return self._run_nodes(levels.next_step(tokens, above), states)

        return grow_on_device(search, roots, rank, expand)


def _widest(trees: Sequence[VerifiedTree]) -> int:
    return max((len(tree.sequence.table.pages) for tree in trees), default=1)
