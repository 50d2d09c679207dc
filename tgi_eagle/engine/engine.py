"""The step loop: draft, verify, accept, commit."""

import logging
import time
from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from tgi_eagle.core.errors import one_line
from tgi_eagle.core.pages import PagePool
from tgi_eagle.engine.batch import Rows, build_step
from tgi_eagle.engine.detokenizer import Vocabulary
from tgi_eagle.engine.device_sampling import Outcomes, sample_and_sync
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.request import Request
from tgi_eagle.engine.scheduler import Scheduler, Work
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.inputs.prompt import PlacedImage
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.drafter import Committed, Drafter, TreeBudget
from tgi_eagle.speculate.head import SpeculativeHead

logger = logging.getLogger(__name__)

_SCORED_ROWS = 64  # of a prompt at a time, since each has a whole vocabulary of logits


class Engine:
    def __init__(self, target: Target, drafter: Drafter | None, limits: Limits) -> None:
        self.target = target
        self.draft_name = "none"  # for people to read; set by `build_engine`
        self.statistics = EngineStats()
        self.head = SpeculativeHead(target, drafter)
        self.slot_bytes = target.decoder.slot_bytes + (drafter.slot_bytes if drafter else 0)
        self._vocabulary = Vocabulary(target.tokenizer)
        self._last_step_ended = 0.0
        self.resize(limits)

    def resize(self, limits: Limits) -> None:
        """Starts over with an empty cache. No sequence may be under way."""
        page_size = self.target.backend.page_size
        self.limits = limits
        self.head.rows_per_pass = limits.max_prefill_tokens  # the size that warm-up finds room for
        self.pool = PagePool(-(-limits.cache_tokens // page_size), page_size)
        self._scheduler = Scheduler(self.pool, self.head.lookahead, self.statistics)
        for slots in (0, self.pool.capacity):  # the old memory must be free before the new is taken
            self._cache = self.target.decoder.create_kv_cache(slots)
            if self.head.drafter is not None:
                self.head.drafter.allocate(slots)
            if not slots and self.target.backend.is_async:
                self.target.decoder.memory()  # which has each rank give back what it has dropped

    def admit(self, request: Request) -> Sequence:
        """Checks a request against the limits. It holds no pages until it is stepped."""
        self.limits.check(request)
        self.statistics.prompt_tokens += len(request.prompt.tokens)
        nodes = self.limits.speculate if request.speculate is None else request.speculate
        return Sequence(
            request, nodes, self.target.backend, self._vocabulary, self.target.eos_token_ids
        )

    def release(self, sequence: Sequence) -> None:
        """Frees the pages of a sequence that will not be stepped again."""
        self._scheduler.evict(sequence)

    def forget_prompts(self) -> None:
        """Empties the prefix cache and the image cache."""
        self.pool.withdraw_all()
        self.target.input_processor.image_cache.clear()

    @torch.inference_mode()
    def step(self, sequences: Iterable[Sequence]) -> None:
        """One pass of the target. A sequence may gain no token, one or several."""
        live = [sequence for sequence in sequences if not sequence.finish_reason]
        if work := self._with_images_encoded(self._scheduler.schedule(live, self.limits)):
            with self.target.backend.stepping():
                self._run(work)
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

    def _run(self, work: list[Work]) -> None:
        started, is_decoding = time.perf_counter(), all(item.sequence.decoding for item in work)
        batch = self._draft(work)
        drafted = time.perf_counter()
        if (verified := self._verify(batch)) is None:
            self._run_in_halves(work)
            return
        outcomes, aux = verified
        checked = time.perf_counter()
        accepted = [self._accept(*pair) for pair in zip(batch, outcomes, strict=True)]
        self._commit(batch, accepted, aux)

        ended, totals = time.perf_counter(), self.statistics
        # The router's turn between two steps is part of what a step costs, unless it was idle.
        pause, self._last_step_ended = started - self._last_step_ended, ended
        seconds = ended - started + (pause if pause < ended - started else 0)
        self.head.record_step(
            (rows.tree for rows in batch if rows.tree), seconds if is_decoding else None
        )
        if is_decoding:
            totals.decoding_steps += 1
            totals.decoding_seconds += seconds
            totals.drafting_seconds += drafted - started
            totals.verifying_seconds += checked - drafted

    def _run_in_halves(self, work: list[Work]) -> None:
        """After running out of memory, so that only a request that is too much alone fails."""
        if len(work) == 1:
            work[0].sequence.fail("the request needs more GPU memory than is free")
            return
        self._run(work[: len(work) // 2])
        self._run(work[len(work) // 2 :])

    def _draft(self, work: list[Work]) -> list[Rows]:
        budgets = [
            TreeBudget(sequence.context, nodes, depth=sequence.remaining - 1)
            for sequence, tokens, nodes in work
            if tokens == sequence.uncached
        ]
        proposed = self.head.propose(budgets, sum(item.tokens for item in work))
        trees = dict(zip((budget.sequence for budget in budgets), proposed, strict=True))
        batch, first = [], 0
        for sequence, tokens, _ in work:
            tree = trees.get(sequence.context)
            batch.append(Rows(sequence, first, tokens, tree))
            first += tokens + (0 if tree is None else len(tree) - 1)
        return batch

    def _verify(self, batch: list[Rows]) -> tuple[Collection[Outcomes], Tensor] | None:
        """Runs the target, for each tree's outcomes and all aux states. None: out of memory."""
        decoder, backend = self.target.decoder, self.target.backend
        try:
            step, embeddings = build_step(batch, decoder)
            hidden, aux = decoder(embeddings, step, self._cache, self.head.aux_layer_ids)
            for rows in batch:
                self._score_prompt(rows, hidden)
            wanted = [row for rows in batch for row in rows.tree_rows]
            if len(wanted) < hidden.shape[0]:
                hidden = hidden.index_select(0, backend.indices(wanted))
            logits = self.head.logits(hidden)
            if backend.is_async:
                return sample_and_sync(batch, step, logits, backend), aux
            return logits.split_with_sizes([len(rows.tree_rows) for rows in batch]), aux
        except torch.OutOfMemoryError:
            logger.warning("A step of %d requests ran out of memory", len(batch))
            return None

    def _score_prompt(self, rows: Rows, hidden: Tensor) -> None:
        sequence, wanted = rows.sequence, rows.sequence.unscored_prompt
        offset, stop = rows.first - sequence.cached, min(wanted.stop, sequence.cached + rows.chain)
        for start in range(wanted.start, stop, _SCORED_ROWS):
            end = min(start + _SCORED_ROWS, stop)
            for logits in self.head.logits(hidden[offset + start : offset + end]).cpu():
                sequence.score_prompt_token(logits)

    def _accept(self, rows: Rows, outcomes: Outcomes) -> list[int]:
        """Emits tokens. Returns the accepted nodes below the root."""
        if rows.tree is None:
            return []
        sequence = rows.sequence
        after_prompt = bool(sequence.answer)
        _, *accepted = accept(rows.tree, lambda node: sequence.emit(outcomes[node]))
        if after_prompt:
            sequence.stats.steps += 1
            sequence.stats.drafted += len(rows.tree) - 1
            sequence.stats.accepted += len(accepted)
            totals = self.statistics
            trees = totals.image_trees if sequence.context.prompt.images else totals.text_trees
            trees.add(rows.tree, len(accepted))
        return accepted

    def _commit(self, batch: list[Rows], accepted: list[list[int]], aux: Tensor) -> None:
        sources, destinations, kept = [], [], []
        starts: dict[Sequence, int] = {}
        for rows, nodes in zip(batch, accepted, strict=True):
            sequence, start = rows.sequence, rows.sequence.cached
            # A prompt is worth keeping even if its answer has ended with the first token.
            for_reuse = self.limits.prefix_caching and rows.chain > 1 and not sequence.error
            if sequence.finish_reason and not for_reuse:
                continue
            root, slot = start + rows.chain - 1, sequence.context.table.slot
            for depth, node in enumerate(nodes, 1):
                if node != depth:
                    sources.append(slot(root + node))
                    destinations.append(slot(root + depth))
            starts[sequence] = start
            sequence.cached += rows.chain + len(nodes)
            self._scheduler.trim(sequence)
            chain = range(rows.first, rows.first + rows.chain)
            kept += [*chain, *(chain[-1] + node for node in nodes)]
        self.target.decoder.move(self._cache, sources, destinations)
        if self.head.drafter is not None and starts:
            if len(kept) < aux.shape[0]:
                aux = self.target.backend.take(aux, self.target.backend.indices(kept))
            states = aux.split_with_sizes([s.cached - start for s, start in starts.items()])
            pairs = zip(starts.items(), states, strict=True)
            self.head.extend([Committed(s.context, start, own) for (s, start), own in pairs])
        if self.limits.prefix_caching:
            self._publish([rows.sequence for rows in batch if not rows.sequence.error])

    def _publish(self, sequences: list[Sequence]) -> None:
        head = self.head
        # A chat's next turn will want the pages that still wait for a resting draft.
        head.draft_extend(
            each.context
            for each in sequences
            if each.finish_reason
            and head.uncached(each.context) > each.cached % self.pool.page_size
        )
        for sequence in sequences:
            self._scheduler.prefixes.publish(sequence, head.uncached(sequence.context))
