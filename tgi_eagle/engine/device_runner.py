"""The model runner on a GPU: it launches a step's graphs, and waits for the device once."""

import logging
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tgi_eagle.backends.cuda import CudaBackend, transfer
from tgi_eagle.backends.cuda.recorder import Recorder
from tgi_eagle.backends.timing import time_call, warm_median
from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.options import MAX_SPECULATE
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.aux_states import AuxColumns
from tgi_eagle.engine.batch import Rows
from tgi_eagle.engine.device_batch import Array
from tgi_eagle.engine.device_sampler import is_final, read_outcomes
from tgi_eagle.engine.device_verifier import DeviceVerifier
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.model_runner import Drafted, ModelRunner, PassSeconds, Verified
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate.costs import DraftPass
from tgi_eagle.speculate.device_drafter import VerifiedRows, VerifiedTree
from tgi_eagle.speculate.device_head import DeviceHead
from tgi_eagle.speculate.device_search import device_tree_sizes
from tgi_eagle.speculate.head import SpeculativeHead
from tgi_eagle.speculate.step_trees import StepTrees

logger = logging.getLogger(__name__)

_TIMED_EAGER_SIZES = (1, 2, 8, 32, 128)  # of rows and of sequences, where there are no graphs


class DeviceRunner(ModelRunner):
    def __init__(
        self,
        decoder: Decoder,
        head: SpeculativeHead,
        statistics: EngineStats,
        aux_columns: AuxColumns,
    ) -> None:
        super().__init__(decoder, head, statistics, aux_columns)
        assert isinstance(decoder.backend, CudaBackend)
        self._create_recorder = decoder.backend.create_recorder
        self._recorder: Recorder | None = None
        self._verifier: DeviceVerifier | None = None
        self._device_head = head if isinstance(head, DeviceHead) else None

    def release(self) -> None:
        verifier, self._verifier = self._verifier, None
        if verifier is not None and self._recorder is not None:
            verifier.drop_graphs()
            if self._device_head is not None:
                self._device_head.drafter.drop_graphs()
            self._recorder.close()
            self._recorder = None

    @torch.inference_mode()
    def prepare(self, cache: KVCache, limits: Limits) -> None:
        backend, started = self._decoder.backend, time.perf_counter()
        self._limits = limits
        self._verifier = DeviceVerifier(self._decoder, cache, self.aux_columns.layer_ids)
        if not limits.cuda_graphs:
            return
        longest = limits.longest + 1 + self._head.lookahead(MAX_SPECULATE)
        pages = -(-longest // backend.page_size)
        with backend.stepping():
            self._recorder = self._create_recorder()
            self._verifier.capture(self._recorder, max(limits.cuda_graphs), limits.speculate, pages)
            if self._device_head is not None and limits.speculate:
                self._device_head.drafter.capture(
                    self._recorder,
                    limits.cuda_graphs,
                    _tree_sizes(limits),
                    rows=max(self._verifier.graph_rows),
                    pages=pages,
                )
        logger.info(
            "Captured CUDA graphs for up to %d requests in %.1f s",
            max(limits.cuda_graphs),
            time.perf_counter() - started,
        )

    def verify(self, drafted: Drafted, cache: KVCache) -> Verified | None:
        assert self._verifier is not None
        batch, trees = drafted
        sequences = [rows.sequence for rows in batch]
        try:
            launched = self._verifier.launch(batch, trees)
            if launched.hidden is not None:
                for rows in batch:
                    self._score_prompt(rows, launched.hidden)
            read = transfer.start_read(launched.results)
            if self._device_head and self._is_decoding and all(map(is_final, sequences)):
                aux = launched.aux[:, self.aux_columns.drafted]
                self._device_head.draft_ahead(_verified_rows(batch, launched.links, aux))
            waiting_since = time.perf_counter()
            links, choices, proposal = launched.split(read())
            waited = time.perf_counter() - waiting_since
            sizes = [rows.tree_size for rows in batch]
            backend = self._decoder.backend
            outcomes = read_outcomes(sequences, sizes, choices, launched.logits, backend)
        except torch.OutOfMemoryError:
            return None
        drafted_eagerly = self._drafted_eagerly()
        if self._is_decoding:
            self._statistics.waiting_seconds += waited
            self._statistics.eager_steps += launched.hidden is not None or drafted_eagerly
        self._head.check_unread(trees, proposal)
        verified_trees = _trees(batch, trees, links)
        self._verified = time.perf_counter()
        return Verified(batch, verified_trees, outcomes, launched.aux)

    @torch.inference_mode()
    def time_passes(self) -> PassSeconds:
        """Of each graph or, if there are none, of eager passes."""
        verifier, limits = self._verifier, self._limits
        assert verifier is not None
        passes = PassSeconds({}, {})
        with self._decoder.backend.stepping():
            for rows in verifier.graph_rows or _TIMED_EAGER_SIZES:
                passes.verify[rows] = self._seconds(partial(verifier.run_on_padding, rows))
            if self._device_head is not None:
                drafter = self._device_head.drafter
                for batch in limits.cuda_graphs or _TIMED_EAGER_SIZES:
                    for nodes in _tree_sizes(limits):
                        if drafter.suits_graph(batch, nodes):
                            seconds = self._seconds(partial(drafter.run_on_padding, batch, nodes))
                            passes.draft[DraftPass(batch, nodes)] = seconds
        self._drafted_eagerly()
        return passes

    def _seconds(self, launch: Callable[[], object]) -> float:
        return warm_median(lambda: time_call(launch, self._decoder.backend))

    def _drafted_eagerly(self) -> bool:
        """Since the last call."""
        if self._device_head is None:
            return False
        drafter = self._device_head.drafter
        ran_eagerly, drafter.ran_eagerly = drafter.ran_eagerly, False
        return ran_eagerly


def _tree_sizes(limits: Limits) -> list[int]:
    return device_tree_sizes(min(limits.speculate, limits.max_drafted))


def _verified_rows(batch: list[Rows], links: Tensor, aux: Tensor) -> VerifiedRows:
    trees = [
        VerifiedTree(
            rows.sequence,
            rows.first,
            rows.tree_size,
            position=rows.sequence.num_computed_tokens,
            may_grow=rows.has_lookahead,
        )
        for rows in batch
    ]
    return VerifiedRows(trees, links, aux)


def _trees(batch: list[Rows], trees: StepTrees, links: Array) -> list[Tree | None]:
    """Those that were verified, with the nodes that the device has picked."""
    tokens, parents, _ = links.T.astype(np.int64).tolist()
    verified: list[Tree | None] = []
    first = 0
    for rows in batch:
        tree = trees.on_host.get(rows.sequence)
        if tree is None and rows.tree_size:
            tree = Tree(rows.sequence.tokens[-1])
            if not rows.sequence.draft.is_stale:
                for node in range(first + 1, first + rows.tree_size):
                    tree.add(parents[node] - first, tokens[node])
        verified.append(tree)
        first += rows.tree_size
    return verified
