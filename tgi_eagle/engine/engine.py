"""The step loop: draft, verify, accept, commit."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from tgi_eagle.core.cache import KVCache
from tgi_eagle.core.errors import one_line
from tgi_eagle.core.pages import PagePool
from tgi_eagle.core.step import StepBuilder
from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request
from tgi_eagle.engine.scheduler import Scheduler, Work
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import Statistics
from tgi_eagle.engine.text import Vocabulary
from tgi_eagle.layers.decoder import DecoderOutput
from tgi_eagle.shims.prompt import PlacedImage
from tgi_eagle.shims.target import Target
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.drafter import Committed, Drafter, TreeBudget
from tgi_eagle.speculate.head import SpeculativeHead

logger = logging.getLogger(__name__)

_SCORED_ROWS = 64  # of a prompt at a time, since each has a whole vocabulary of logits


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
        self.statistics = Statistics()
        self.head = SpeculativeHead(target, drafter)
        self.pool = PagePool(-(-limits.cache_tokens // page_size), page_size)
        self._cache = KVCache(target.spec.cache_shape, self.pool.capacity)
        if drafter is not None:
            drafter.allocate(self.pool.capacity)
        self._scheduler = Scheduler(self.pool, self.head.lookahead, self.statistics)
        self._vocabulary = Vocabulary(target.tokenizer)

    def admit(self, request: Request) -> Sequence:
        """Checks a request against the limits. It holds no pages until it is stepped."""
        self.limits.check(request)
        self.statistics.prompt_tokens += len(request.prompt.tokens)
        nodes = self.limits.speculate if request.speculate is None else request.speculate
        return Sequence(
            request, nodes, self.pool.page_size, self._vocabulary, self.target.eos_token_ids
        )

    def release(self, sequence: Sequence) -> None:
        """Frees the pages of a sequence that will not be stepped again."""
        self._scheduler.evict(sequence)

    def forget_prompts(self) -> None:
        """Empties the prefix cache and the image cache."""
        self.pool.withdraw_all()
        self.target.prompter.image_cache.clear()

    @torch.inference_mode()
    def step(self, sequences: Iterable[Sequence]) -> None:
        """One pass of the target. A sequence may gain no token, one or several."""
        live = [sequence for sequence in sequences if not sequence.finish_reason]
        if work := self._with_images_encoded(self._scheduler.schedule(live, self.limits)):
            with self.target.backend.stepping():
                batch = self._draft(work)
                output, logits = self._verify(batch)
                for rows in batch:
                    self._score_prompt(rows, output.hidden)
                kept = [self._accept(*pair) for pair in zip(batch, logits, strict=True)]
                self._commit(batch, kept, output.aux)
        for sequence in live:
            if sequence.finish_reason:
                self.release(sequence)

    def finish(self, sequences: Collection[Sequence]) -> None:
        while not all(sequence.finish_reason for sequence in sequences):
            self.step(sequences)

    def _with_images_encoded(self, scheduled: list[Work]) -> list[Work]:
        """A step calls the vision tower once at most, so running answers go on between tiles."""
        ready, tower_is_free = [], True
        for work in scheduled:
            sequence = work.sequence
            end = sequence.cached + work.tokens + 1  # the draft reads one token ahead
            images = sequence.context.prompt.images_between(sequence.cached, end)
            waiting = [placed for placed in images if not placed.image.encoded]
            if waiting and tower_is_free:
                tower_is_free = False
                self._call_tower(sequence, waiting[0])
            if not all(placed.image.encoded for placed in waiting):
                continue
            if any(len(placed.image.features()) != len(placed.positions) for placed in images):
                sequence.fail("an image's features and placeholders differ in number")
            else:
                ready.append(work)
        return ready

    def _call_tower(self, sequence: Sequence, placed: PlacedImage) -> None:
        self.statistics.tower_calls += 1
        try:
            placed.image.encode_more()
        except Exception as error:
            logger.exception("An image could not be encoded")
            sequence.fail(f"an image could not be encoded: {one_line(error)}")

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
            spans = [
                span for span in prompt.bidirectional if span.start < end and start < span.stop
            ]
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

    def _score_prompt(self, rows: _Rows, hidden: Tensor) -> None:
        sequence, wanted = rows.sequence, rows.sequence.unscored_prompt
        offset, stop = rows.first - sequence.cached, min(wanted.stop, sequence.cached + rows.chain)
        for start in range(wanted.start, stop, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, stop)
            logits = self.head.logits(hidden[offset + start : offset + end])
            pairs = zip(logits, sequence.context.tokens[start + 1 : end + 1], strict=True)
            sequence.prompt_logprobs += [float(row.log_softmax(0)[token]) for row, token in pairs]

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
            totals = self.statistics
            trees = totals.image_trees if sequence.context.prompt.images else totals.text_trees
            trees.add(rows.tree, len(accepted))
        return accepted

    def _commit(self, batch: list[_Rows], accepted: list[list[int]], aux: Tensor) -> None:
        committed: dict[Sequence, Committed] = {}
        for rows, nodes in zip(batch, accepted, strict=True):
            sequence, start = rows.sequence, rows.sequence.cached
            # A prompt is worth keeping even if its answer has ended with the first token.
            for_reuse = self.limits.prefix_caching and rows.chain > 1 and not sequence.error
            if sequence.finish_reason and not for_reuse:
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
            committed[sequence] = Committed(sequence.context, start, aux[kept])
        self.head.extend(list(committed.values()))
        if self.limits.prefix_caching:
            for sequence in committed:
                self._scheduler.prefixes.publish(sequence)
