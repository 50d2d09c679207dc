"""Serves a draft on a GPU: one graph takes in the accepted tokens and grows the next trees.

The host sends a few numbers and the pages of each sequence. The device builds every step from them.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.graphs import Graphs, Inputs, Outputs, bucket, page_table_of
from tgi_eagle.backends.cuda.kernels.ranking import top_children
from tgi_eagle.backends.cuda.kernels.trees import follow_paths
from tgi_eagle.backends.cuda.recorder import Recorder
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.noise import seed_key
from tgi_eagle.core.step import RotaryLayout, page_lists
from tgi_eagle.drafts.kinds.device_steps import DeviceSteps
from tgi_eagle.drafts.kinds.network_drafter import NetworkDrafter
from tgi_eagle.inputs.prompt import Prompt, linear_layout
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.device_drafter import DeviceDrafter, VerifiedRows, VerifiedTree
from tgi_eagle.speculate.device_search import Ranked, SearchShape
from tgi_eagle.speculate.drafter import Committed, TreeBudget
from tgi_eagle.speculate.proposal import Proposal

_FREE_ROWS = 16  # a pass of this many costs no more than one of a single row
_FIELDS = ("first_rows", "sizes", "positions", "rotary_offsets", "may_grow", "seed_keys")


class GraphShape(NamedTuple):
    batch: int
    nodes: int
    pages: int  # the width of the page table


class AcceptedPaths(NamedTuple):
    """What the target has accepted since the last trees. A padding sequence has a length of 0."""

    rows: Tensor  # [batch, longest], of the aux states, padded with 0
    tokens: Tensor  # [batch, longest], the one that was chosen after each
    lengths: Tensor  # [batch]

    def newest(self, values: Tensor) -> Tensor:
        """From `rows` or `tokens` to each path's last, `[batch]`."""
        return values.gather(1, (self.lengths[:, None] - 1).clamp_(min=0))[:, 0]


class GraphedDrafter(NetworkDrafter, DeviceDrafter):
    """Among a class's bases, it comes before the kind's own drafter, whose `extend` it keeps."""

    _graphs: Graphs[GraphShape] | None = None
    _shapes: Mapping[int, Mapping[int, GraphShape]] = {}  # the captured ones, by nodes and batch

    @abstractmethod
    def _search_shape(self, nodes: int) -> SearchShape: ...

    @abstractmethod
    def _extend_and_grow(self, shape: GraphShape, inputs: Inputs, paths: AcceptedPaths) -> Outputs:
        """Returns the tensors of a `Proposal`. A graph holds this, so it must read nothing back."""

    def _rotary_layout(self, prompt: Prompt) -> RotaryLayout:
        return linear_layout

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
        shapes: dict[int, dict[int, GraphShape]] = {}
        for size in sorted(tree_sizes, reverse=True):
            for batch in sorted(batch_sizes, reverse=True):
                if self.suits_graph(batch, size):
                    shape = GraphShape(batch, size, pages)
                    self._graphs.capture(self._run, shape, self._arrays([], batch))
                    shapes.setdefault(size, {})[batch] = shape
        self._shapes = shapes

    def drop_graphs(self) -> None:
        self._graphs, self._shapes = None, {}

    def run_on_padding(self, batch: int, nodes: int) -> None:
        self._launch([], self._blank_rows(1), batch, nodes)

    def newest_rows(self, batch: int, nodes: int) -> int:
        shape = self._graph_shape(batch, nodes)
        return self._longest_path(shape or GraphShape(batch, nodes, pages=0))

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
        shape = (shape or GraphShape(batch, nodes, 0))._replace(pages=widest_table(trees))
        outputs = self._run(shape, self._upload(trees, shape) | dict(rows))
        return self._proposal(outputs, shape, len(trees))

    def _upload(self, trees: Sequence[VerifiedTree], shape: GraphShape) -> dict[str, Tensor]:
        return transfer.upload(self._arrays(trees, shape.batch), self._backend.device, shape.pages)

    def _graph_shape(self, batch: int, nodes: int) -> GraphShape | None:
        by_batch = self._shapes.get(bucket(nodes, self._shapes) or 0, {})
        return by_batch.get(bucket(batch, by_batch) or 0)

    def _arrays(self, trees: Sequence[VerifiedTree], batch: int) -> transfer.Arrays:
        """Each is `[batch]`, but for the heap. A padding sequence has no rows and grows no tree."""
        table, temperatures = np.zeros((len(_FIELDS), batch), np.int64), np.zeros(batch)
        for index, (sequence, first_row, rows, position, may_grow) in enumerate(trees):
            # From the prompt's end on, rotary positions run along with logical ones.
            offset = self._rotary_layout(sequence.prompt)(position + 1)[0] - (position + 1)
            key = 0
            if sequence.noise is not None:
                key, temperatures[index] = seed_key(sequence.noise.seed), sequence.noise.temperature
            table[:, index] = first_row, rows, position, offset, may_grow, key
        tables = [tree.sequence.table for tree in trees] if self.slot_bytes else []
        starts, pages = page_lists(tables, batch)
        fields = dict(zip(_FIELDS, table, strict=True))
        return fields | {"temperatures": temperatures, "page_starts": starts, "heap": pages}

    def _blank_rows(self, rows: int) -> Inputs:
        device = self._backend.device
        return {
            "links": torch.zeros(rows, 3, dtype=torch.int64, device=device),
            "aux": torch.zeros(rows, self._aux_width, dtype=self._backend.dtype, device=device),
        }

    def _proposal(self, outputs: Outputs, shape: GraphShape, trees: int) -> Proposal:
        tokens, parents, logprobs = outputs
        counts = [self._search_shape(shape.nodes).nodes] * trees
        return Proposal(tokens, parents, logprobs, counts, is_async=True)

    def _longest_path(self, shape: GraphShape) -> int:
        """Room for a whole branch of the draft's own, and at small batches for lookup's too."""
        return max(self._search_shape(shape.nodes).levels + 1, _FREE_ROWS // shape.batch)

    # From here on is what a graph holds.

    def _run(self, shape: GraphShape, inputs: Inputs) -> Outputs:
        paths = follow_paths(
            inputs["links"], inputs["first_rows"], inputs["sizes"], self._longest_path(shape)
        )
        return self._extend_and_grow(shape, inputs, AcceptedPaths(*paths))

    def _steps(
        self, shape: GraphShape, inputs: Inputs, cache: KVCache, prefix_start: int
    ) -> DeviceSteps:
        page_size = self._backend.page_size
        table = page_table_of(inputs, shape.pages, cache, page_size)
        return DeviceSteps(
            table, inputs["rotary_offsets"], page_size, cache.spare_slot, prefix_start
        )

    def _states(self, inputs: Inputs, rows: Tensor) -> Tensor:
        """The target's, as the network expects them: `[rows.numel(), width]`."""
        return self._normed(inputs["aux"].index_select(0, rows.flatten()))

    def _rank(
        self, logits: Tensor, inputs: Inputs, positions: Tensor, depth: int, children: int
    ) -> Ranked:
        """The children that lie `depth` after `positions` `[batch]`, under the noise there."""
        return top_children(
            logits,
            self._device_token_ids,
            inputs["seed_keys"],
            inputs["temperatures"],
            positions,
            depth,
            children,
            tuning.SHARPNESS,
        )


def widest_table(trees: Sequence[VerifiedTree]) -> int:
    return max((len(tree.sequence.table.pages) for tree in trees), default=1)
