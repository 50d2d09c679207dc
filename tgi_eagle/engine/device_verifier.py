"""The target's pass on a GPU, from laying out the trees to sampling, as a CUDA graph if it can."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.backends.cuda import transfer
from tgi_eagle.backends.cuda.graphs import Graphs, Inputs, Outputs, bucket, page_table_of
from tgi_eagle.backends.cuda.kernels.sampling import CHOICE_WIDTH, sample
from tgi_eagle.backends.cuda.kernels.trees import Merging, place_trees
from tgi_eagle.backends.cuda.recorder import Recorder
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import MAX_GRAPH_ROWS, default_graph_sizes
from tgi_eagle.core.step import Step
from tgi_eagle.engine.batch import Rows, embed_with_images
from tgi_eagle.engine.device_batch import (
    STEP_FIELDS,
    Array,
    StepShape,
    decoding_arrays,
    prompt_arrays,
    with_trees_and_sampling,
)
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate import tuning
from tgi_eagle.speculate.step_trees import StepTrees

MERGING = Merging(tuning.CALIBRATION_BINS, tuning.MAX_PROB, tuning.AGREEMENT_WEIGHT)
_PROPOSAL = {
    "drafted_tokens": torch.int64,
    "drafted_parents": torch.int64,
    "drafted_logprobs": torch.float32,
}
_EDIT = "edit "
_HEAP_WORDS = 1 << 14  # for each sequence's penalties and tree; a step that needs more is eager


class PendingPass(NamedTuple):
    """Tensors that the device is still computing. A graph's last until the next step."""

    results: Tensor  # float64; all that the host reads
    links: Tensor  # [nodes, 3]: each one's token, its parent or -1, and the token chosen after it
    logits: Tensor  # [nodes, vocab_size]
    aux: Tensor  # [rows, aux layers * hidden_size]
    hidden: Tensor | None = None  # [rows, hidden_size], unless it was a graph

    def split(self, results: Array) -> tuple[Array, Array, Array]:
        """The values of the links, of the choices, and of the proposal's three tensors."""
        end = len(self.links) * (3 + CHOICE_WIDTH)
        nodes = results[:end].reshape(-1, 3 + CHOICE_WIDTH)
        return nodes[:, :3], nodes[:, 3:], results[end:].reshape(3, -1)


class DeviceVerifier:
    def __init__(self, decoder: Decoder, cache: KVCache, aux_layer_ids: tuple[int, ...]) -> None:
        self._decoder, self._cache, self._aux_layer_ids = decoder, cache, aux_layer_ids
        self._device, self._page_size = decoder.backend.device, decoder.backend.page_size
        self._graphs: Graphs[StepShape] | None = None
        self._shapes: dict[int, tuple[StepShape, int]] = {}  # by rows, with the other ranks' id
        self._edit_words = 0

    @property
    def graph_rows(self) -> list[int]:
        return sorted(self._shapes)

    def capture(self, recorder: Recorder, batch: int, nodes: int, pages: int) -> None:
        """A graph serves any step of as many rows, however they are shared among its sequences."""
        sizes = default_graph_sizes(max(2, batch * (1 + nodes)))
        shapes = [StepShape(rows, min(rows, batch), pages, min(rows - 1, nodes)) for rows in sizes]
        self._decoder.apply_edits(self._cache)  # so that what is taken below is only padding
        self._edit_words = transfer.packed_words(self._with_edits({}, sizes[-1]))
        words = transfer.packed_words(self._padding(shapes[-1])) + self._edit_words
        words += (batch + 1) * (pages + _HEAP_WORDS)
        packed = torch.zeros(words, dtype=torch.int64, device=self._device)
        proposal = self._blank_proposal(min(max(1, batch * nodes), MAX_GRAPH_ROWS))
        self._graphs = Graphs(recorder, packed, proposal)
        for shape in reversed(shapes):
            arrays = self._with_edits(self._padding(shape), shape.rows)
            with self._decoder.capturing() as graph_id:
                self._graphs.capture(self._run_graph, shape, arrays)
            self._shapes[shape.rows] = shape, graph_id

    def drop_graphs(self) -> None:
        self._graphs, self._shapes = None, {}
        self._decoder.drop_graphs(self._cache)

    def launch(self, batch: list[Rows], trees: StepTrees) -> PendingPass:
        proposal = {}
        if trees.proposal is not None:
            proposal = dict(zip(_PROPOSAL, trees.proposal.tensors, strict=True))
        shape, spare_slot = StepShape.exact(batch), self._cache.spare_slot
        if not all(rows.sequence.is_decoding for rows in batch):
            arrays, chains = prompt_arrays(batch, trees, spare_slot)
            arrays = with_trees_and_sampling(arrays, batch, trees, len(batch))
            return self._run_eagerly(shape._replace(chains=chains), arrays, proposal, batch)
        if rows := bucket(shape.rows, self._shapes):
            padded, _ = self._shapes[rows]
            shape = padded if len(batch) <= padded.sequences else shape
        arrays = decoding_arrays(batch, shape, self._page_size, spare_slot)
        arrays = with_trees_and_sampling(arrays, batch, trees, shape.sequences)
        return self._replay_or_run(shape, arrays, proposal)

    def run_on_padding(self, rows: int) -> None:
        shape, _ = self._shapes.get(rows) or (StepShape(rows, 1, 1, 0), None)
        self._replay_or_run(shape, self._padding(shape), {})

    def _replay_or_run(
        self, shape: StepShape, arrays: dict[str, Array], proposal: Inputs
    ) -> PendingPass:
        captured, graph_id = self._shapes.get(shape.rows, (None, 0))
        graphs, spare_words = self._graphs, shape.pages + self._edit_words
        if captured != shape or graphs is None or not graphs.fits(arrays, proposal, spare_words):
            return self._run_eagerly(shape, arrays, proposal, [])
        arrays = self._with_edits(arrays, shape.rows)
        with self._decoder.replaying(self._cache, graph_id):
            return PendingPass(*graphs.replay(shape, arrays, proposal))

    def _run_eagerly(
        self, shape: StepShape, arrays: dict[str, Array], proposal: Inputs, batch: list[Rows]
    ) -> PendingPass:
        inputs = transfer.upload(arrays, self._device, spare_words=shape.pages)
        return self._run(shape, inputs | dict(proposal or self._blank_proposal(1)), None, batch)

    def _padding(self, shape: StepShape) -> dict[str, Array]:
        arrays = decoding_arrays([], shape, self._page_size, self._cache.spare_slot)
        return with_trees_and_sampling(arrays, [], StepTrees(), shape.sequences)

    def _with_edits(self, arrays: dict[str, Array], rows: int) -> dict[str, Array]:
        edits = self._decoder.take_edits(self._cache, rows)
        return {f"{_EDIT}{index}": edit for index, edit in enumerate(edits)} | arrays

    def _blank_proposal(self, nodes: int) -> Inputs:
        return {
            name: torch.zeros(nodes, dtype=dtype, device=self._device)
            for name, dtype in _PROPOSAL.items()
        }

    # From here on is what a graph holds.

    def _run_graph(self, shape: StepShape, inputs: Inputs) -> Outputs:
        edits = [tensor for name, tensor in inputs.items() if name.startswith(_EDIT)]
        results, links, logits, aux, _ = self._run(shape, inputs, edits, [])
        return results, links, logits, aux

    def _run(
        self, shape: StepShape, inputs: Inputs, edits: list[Tensor] | None, batch: list[Rows]
    ) -> PendingPass:
        """`batch` is needed only for its images."""
        decoder, heap, owners = self._decoder, inputs["heap"], inputs["node_owners"]
        step = Step(
            **{name: inputs[name] for name in STEP_FIELDS},
            branch_slots=heap.new_zeros(shape.rows, shape.depth),
            page_table=page_table_of(inputs, shape.pages, self._cache, self._page_size),
            page_size=self._page_size,
            prefix_start=0,
            chains=shape.chains,
        )
        parents = torch.full_like(owners, -1)
        proposal = [inputs[name] for name in _PROPOSAL]
        if shape.depth:
            vocab_size = decoder.spec.vocab_size
            place_trees(step, parents, inputs["plans"], heap, proposal, vocab_size, MERGING)

        embeddings = embed_with_images(decoder, step.tokens, batch)
        logit_rows = inputs.get("logit_rows")
        hidden, aux, logits = decoder.verify(
            embeddings, step, self._cache, self._aux_layer_ids, logit_rows, edits
        )
        tokens, positions = step.tokens, step.logical_positions
        if logit_rows is not None:
            tokens, positions = tokens[logit_rows], positions[logit_rows]
        choices = sample(logits, tokens, parents, owners, positions, inputs["settings"], heap)
        links = torch.stack([tokens, parents, choices[:, 0].long()], dim=1)
        nodes = torch.cat([links.double(), choices], dim=1)
        results = torch.cat([nodes.flatten(), *(tensor.double() for tensor in proposal)])
        return PendingPass(results, links, logits, aux, hidden)
