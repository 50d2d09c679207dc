"""The step loop: draft, verify, accept, commit."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.core.cache import KVCache, PagePool
from tgi_eagle.core.errors import RequestError, one_line
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request
from tgi_eagle.engine.scheduler import Scheduler, Work
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.text import Vocabulary
from tgi_eagle.layers.decoder import DecoderOutput
from tgi_eagle.shims.target import Target
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.drafter import Committed, Drafter, TreeBudget
from tgi_eagle.speculate.head import SpeculativeHead

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Rows:
    """One sequence's rows in a step: a chain and, if that reaches its last token, a tree."""

    sequence: Sequence
    first: int
    chain: int
    tree: Tree | None  # its root is the chain's last row

    @property
    def tree_rows(self) -> range:
        root = self.first + self.chain - 1
        return range(root, root + (0 if self.tree is None else len(self.tree)))


class Engine:
    def __init__(self, target: Target, drafter: Drafter | None, limits: Limits) -> None:
        page_size = target.backend.page_size
        self.target = target
        self.limits = limits
        self.head = SpeculativeHead(target, drafter)
        self.pool = PagePool(-(-limits.cache_tokens // page_size), page_size)
        self._cache = KVCache(target.spec.cache_shape, self.pool.capacity)
        if drafter is not None:
            drafter.allocate(self.pool.capacity)
        self._scheduler = Scheduler(self.pool, self.head.lookahead)
        self._vocabulary = Vocabulary(target.tokenizer)

    def admit(self, request: Request) -> Sequence:
        """Checks a request against the limits. It holds no pages until it is stepped."""
        self.limits.check(request)
        nodes = self.limits.speculate if request.speculate is None else request.speculate
        return Sequence(
            request, nodes, self.pool.page_size, self._vocabulary, self.target.eos_token_ids
        )

    def release(self, sequence: Sequence) -> None:
        """Frees the pages of a sequence that will not be stepped again."""
        self._scheduler.evict(sequence)

    @torch.inference_mode()
    def step(self, sequences: Iterable[Sequence]) -> None:
        """One pass of the target. A sequence may gain no token, one or several."""
        live = [sequence for sequence in sequences if not sequence.finish_reason]
        scheduled = self._scheduler.schedule(live, self.limits)
        work = [item for item in scheduled if self._encode_images(item)]
        if work:
            with self.target.backend.stepping():
                batch = self._draft(work)
                output, logits = self._verify(batch)
                kept = [self._accept(*pair) for pair in zip(batch, logits, strict=True)]
                self._commit(batch, kept, output.aux)
        for sequence in live:
            if sequence.finish_reason:
                self.release(sequence)

    def _encode_images(self, work: Work) -> bool:
        sequence = work.sequence
        end = sequence.cached + work.tokens + 1  # the draft reads one token ahead
        try:
            for placed in sequence.context.prompt.images_between(sequence.cached, end):
                if len(placed.image.features()) != len(placed.positions):
                    raise RequestError("its features and placeholders differ in number")
        except Exception as error:
            logger.exception("An image could not be encoded")
            sequence.fail(f"an image could not be encoded: {one_line(error)}")
        return not sequence.finish_reason

    def _draft(self, work: list[Work]) -> list[_Rows]:
        budgets = [
            TreeBudget(sequence.context, nodes, depth=sequence.remaining - 1)
            for sequence, tokens, nodes in work
            if tokens == sequence.uncached
        ]
        trees = dict(zip((b.context for b in budgets), self.head.propose(budgets), strict=True))
        batch, first = [], 0
        for sequence, tokens, _ in work:
            tree = trees.get(sequence.context)
            batch.append(_Rows(sequence, first, tokens, tree))
            first += tokens + (0 if tree is None else len(tree) - 1)
        return batch

    def _verify(self, batch: list[_Rows]) -> tuple[DecoderOutput, tuple[Tensor, ...]]:
        """Runs the target. Returns the logits `[nodes, vocab_size]` of each sequence's tree."""
        builder = StepBuilder()
        for rows in batch:
            context, start = rows.sequence.context, rows.sequence.cached
            table, prompt, end = context.table, context.prompt, start + rows.chain
            spans = [span for span in prompt.bidirectional if start <= span.start < end]
            builder.add_chain(table, prompt.rotary, start, context.tokens[start:end], spans)
            if rows.tree is not None:
                builder.add_nodes(table, prompt.rotary, end - 1, rows.tree, first=1)
        step = builder.build()

        decoder = self.target.decoder
        embeddings = decoder.embed(step.tokens)
        for rows in batch:
            chain = embeddings[rows.first : rows.first + rows.chain]
            rows.sequence.context.prompt.overlay_images(chain, rows.sequence.cached)
        output = decoder(embeddings, step, self._cache, self.head.boundaries)
        logits = self.head.logits(output.hidden[[i for rows in batch for i in rows.tree_rows]])
        return output, logits.split([len(rows.tree_rows) for rows in batch])

    def _accept(self, rows: _Rows, logits: Tensor) -> list[int]:
        """Emits tokens. Returns the accepted nodes below the root."""
        if rows.tree is None:
            return []
        sequence = rows.sequence
        after_prompt = bool(sequence.answer)
        _, *accepted = accept(rows.tree, lambda node: sequence.emit(logits[node]))
        if after_prompt:
            sequence.stats.steps += 1
            sequence.stats.drafted += len(rows.tree) - 1
            sequence.stats.accepted += len(accepted)
        return accepted

    def _commit(self, batch: list[_Rows], accepted: list[list[int]], aux: Tensor) -> None:
        committed = []
        for rows, nodes in zip(batch, accepted, strict=True):
            sequence, start = rows.sequence, rows.sequence.cached
            if sequence.finish_reason:
                continue
            root, slot = start + rows.chain - 1, sequence.context.table.slot
            self._cache.move(
                [slot(root + node) for node in nodes],
                [slot(root + depth) for depth in range(1, len(nodes) + 1)],
            )
            sequence.cached += rows.chain + len(nodes)
            self._scheduler.trim(sequence)
            chain = range(rows.first, rows.first + rows.chain)
            kept = [*chain, *(chain[-1] + node for node in nodes)]
            committed.append(Committed(sequence.context, start, aux[kept]))
        self.head.extend(committed)
