"""The model runner: the draft's and the target's passes for one step, and their timing."""

import time
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_eagle.core.kv_cache import KVCache
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.aux_states import AuxColumns
from tgi_eagle.engine.batch import Rows, build_step, embed_with_images
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.sampling import Outcomes
from tgi_eagle.engine.scheduler import Work
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate.costs import DraftPass
from tgi_eagle.speculate.drafter import TreeBudget
from tgi_eagle.speculate.head import SpeculativeHead
from tgi_eagle.speculate.step_trees import StepTrees

_SCORED_ROWS = 64  # of a prompt at a time, since each has a whole vocabulary of logits


class Drafted(NamedTuple):
    batch: list[Rows]
    trees: StepTrees


class Verified(NamedTuple):
    """A pass of the target. The first three fields have an item for each sequence."""

    batch: list[Rows]
    trees: list[Tree | None]  # None for a chunk that does not reach the end of its prompt
    outcomes: Collection[Outcomes]
    aux: Tensor  # [rows, aux layers * hidden_size]


class PassSeconds(NamedTuple):
    """A GPU's, on padding, which attends to nothing."""

    verify: dict[int, float]  # by rows
    draft: dict[DraftPass, float]


class ModelRunner:
    def __init__(
        self,
        decoder: Decoder,
        head: SpeculativeHead,
        statistics: EngineStats,
        aux_columns: AuxColumns,
    ) -> None:
        self.aux_columns = aux_columns
        self._decoder = decoder
        self._head = head
        self._statistics = statistics
        # Of the step under way, until `record_step`.
        self._is_decoding = False
        self._started = self._drafted = self._verified = self._last_step_ended = 0.0

    def release(self) -> None:
        """Lets go of the KV cache."""

    def prepare(self, cache: KVCache, limits: Limits) -> None:
        """Gets ready for steps on this KV cache."""

    def time_passes(self) -> PassSeconds | None:
        """None where the host runs the passes itself, and so can time them as it goes."""
        return None

    def draft(self, work: list[Work]) -> Drafted:
        self._started = time.perf_counter()
        self._is_decoding = all(item.sequence.is_decoding for item in work)
        budgets = [
            TreeBudget(sequence, nodes, depth=sequence.remaining - 1)
            for sequence, tokens, nodes in work
            if tokens == sequence.num_uncomputed_tokens
        ]
        trees = self._head.propose(budgets, sum(item.tokens for item in work))
        batch, first = [], 0
        for sequence, tokens, nodes in work:
            has_tree = tokens == sequence.num_uncomputed_tokens
            tree_size = len(trees.layout(sequence)) if has_tree else 0
            rows = Rows(sequence, first, tokens, tree_size, has_lookahead=nodes > 0)
            batch.append(rows)
            first = rows.tree_rows.stop if has_tree else first + tokens
        self._drafted = time.perf_counter()
        return Drafted(batch, trees)

    def verify(self, drafted: Drafted, cache: KVCache) -> Verified | None:
        """Runs the target. None: out of memory."""
        decoder = self._decoder
        batch, trees = drafted
        try:
            step = build_step(batch, trees, cache.spare_slot)
            embeddings = embed_with_images(decoder, step.tokens, batch)
            wanted = [row for rows in batch for row in rows.tree_rows]
            logit_rows = decoder.backend.indices(wanted) if len(wanted) < len(embeddings) else None
            hidden, aux, logits = decoder.verify(
                embeddings, step, cache, self.aux_columns.layer_ids, logit_rows
            )
            for rows in batch:
                self._score_prompt(rows, hidden)
        except torch.OutOfMemoryError:
            return None
        outcomes = logits.split_with_sizes([rows.tree_size for rows in batch])
        verified_trees = [
            trees.on_host.get(rows.sequence) or Tree(rows.sequence.tokens[-1])
            if rows.tree_size
            else None
            for rows in batch
        ]
        self._verified = time.perf_counter()
        return Verified(batch, verified_trees, outcomes, aux)

    def record_step(self, verified: Verified) -> None:
        """Tells the planner and the statistics, once the step's tokens are out."""
        ended = time.perf_counter()
        seconds, pause = ended - self._started, self._started - self._last_step_ended
        self._last_step_ended = ended
        if pause < seconds:  # the work between two steps is part of the cost, unless it was idle
            seconds += pause
        self._head.record_step(seconds if self._is_decoding else None)
        if self._is_decoding:
            totals = self._statistics
            totals.decoding_steps += 1
            totals.decoding_seconds += seconds
            totals.drafting_seconds += self._drafted - self._started
            totals.verifying_seconds += self._verified - self._drafted

    def _score_prompt(self, rows: Rows, hidden: Tensor) -> None:
        sequence, wanted = rows.sequence, rows.sequence.unscored_prompt
        offset = rows.first - sequence.num_computed_tokens  # from a position to its row
        stop = min(wanted.stop, sequence.num_computed_tokens + rows.chain)
        for start in range(wanted.start, stop, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, stop)
            for logits in self._head.logits(hidden[offset + start : offset + end]).cpu():
                sequence.score_prompt_token(logits)
