"""The engine: it owns the requests, and each step schedules, drafts, verifies, accepts, commits."""

import logging
import time
from collections.abc import Iterable
from functools import partial
from itertools import count

import torch

from tgi_eagle.core.tree import Tree
from tgi_eagle.engine.aux_states import Accepted, AuxColumns, hand_on
from tgi_eagle.engine.detokenizer import Vocabulary
from tgi_eagle.engine.draft_swap import swap_drafter
from tgi_eagle.engine.encoder_queue import EncoderQueue
from tgi_eagle.engine.kv_cache_manager import KVCacheManager
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.model_runner import ModelRunner, Verified
from tgi_eagle.engine.observer import CommitObserver as CommitObserver
from tgi_eagle.engine.observer import GuardedObserver
from tgi_eagle.engine.request import Completion, Request, StepOutput
from tgi_eagle.engine.scheduler import Scheduler, Work
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.loading.target import Target
from tgi_eagle.speculate.acceptance import accept
from tgi_eagle.speculate.device_head import create_head
from tgi_eagle.speculate.drafter import Drafter
from tgi_eagle.speculate.head import SpeculativeHead
from tgi_eagle.speculate.planner import TreePlanner

logger = logging.getLogger(__name__)

_GRAMMAR_POLL_SECONDS = 0.001


class Engine:
    """For one thread at a time."""

    def __init__(
        self,
        target: Target,
        drafter: Drafter | None,
        limits: Limits,
        planner: TreePlanner | None = None,
        observer: CommitObserver | None = None,
        draft_name: str = "none",
    ) -> None:
        self.target = target
        self.draft_name = draft_name  # for people to read
        self.statistics = EngineStats()
        self._observer = GuardedObserver(observer)
        self.use_head(create_head(target, drafter, planner))
        self.kv_cache = KVCacheManager(target.decoder, self.head, self.statistics)
        self.sequences: dict[int, Sequence] = {}  # the unfinished ones by id, the oldest first
        self._encoder_queue = EncoderQueue(target, self.statistics)
        self._scheduler = Scheduler(self.kv_cache, self._encoder_queue)
        self._vocabulary = Vocabulary(target.tokenizer)
        self._ids = count()
        self._apply(limits)

    @property
    def has_work(self) -> bool:
        return bool(self.sequences)

    def configure(self, limits: Limits) -> None:
        """Changes the limits, while there is no request."""
        assert not self.has_work
        if limits != self.limits:
            self._apply(limits)

    def swap_drafter(self, drafter: Drafter | None, name: str) -> None:
        """Between steps; None leaves lookup alone. After a SetupError, the old one still serves."""
        swap_drafter(self, drafter)
        self.draft_name = name
        self.statistics.draft_swaps += 1

    def use_head(self, head: SpeculativeHead) -> None:
        """With a new runner, which has yet to be prepared."""
        target, observed = self.target, self._observer.aux_layer_ids
        columns = AuxColumns.of(observed, head.aux_layer_ids, target.spec.hidden_size)
        self.head = head
        self.runner = _runner_class(target)(target.decoder, head, self.statistics, columns)

    def _apply(self, limits: Limits) -> None:
        self.limits = limits
        self.head.rows_per_pass = limits.max_prefill_tokens  # the size that warm-up finds room for
        self.runner.release()
        self.kv_cache.configure(limits)
        self.runner.prepare(self.kv_cache.target, limits)

    def add(self, request: Request) -> int:
        """Returns the id that its outputs will carry. It holds no pages until it is scheduled."""
        self.limits.check(request)
        nodes = self.limits.speculate if request.speculate is None else request.speculate
        sequence = Sequence(next(self._ids), request, nodes, self.target, self._vocabulary)
        self.sequences[sequence.id] = sequence
        self.statistics.prompt_tokens += len(request.prompt.tokens)
        return sequence.id

    def abort(self, request_id: int) -> None:
        """Frees a request, unless it has finished already."""
        if (sequence := self.sequences.pop(request_id, None)) is not None:
            self._observer.on_end(sequence)
            self.kv_cache.free(sequence)
            self._encoder_queue.drop_unwanted(self.sequences.values())

    @torch.inference_mode()
    def step(self) -> list[StepOutput]:
        """One pass of the target. There is an output for each request that gained or ended."""
        work = self._scheduler.schedule(list(self.sequences.values()), self.limits)
        if self._encoder_queue.has_work:
            with self.target.backend.stepping():
                self._encoder_queue.step(wait=not work)
        elif not work:
            time.sleep(_GRAMMAR_POLL_SECONDS)  # all that is left waits for a grammar's mask
        if work:
            with self.target.backend.stepping():
                batch = self.runner.draft(work)
                verified = self.runner.verify(batch, self.kv_cache.target)
                if verified is None:
                    self._recover_from_oom(work)
                else:
                    paths = self._accept(verified)
                    self._commit(verified, paths)
                    self.runner.record_step(verified)
        return self._take_outputs()

    def generate(self, requests: Iterable[Request]) -> list[Completion]:
        """Runs these to their ends. The engine must have no others."""
        assert not self.has_work
        completions: dict[int, Completion] = {}
        try:
            request_ids = [self.add(request) for request in requests]
            while self.has_work:
                completions |= {o.request_id: o.completion for o in self.step() if o.completion}
        finally:
            for request_id in list(self.sequences):
                self.abort(request_id)
        return [completions[request_id] for request_id in request_ids]

    def reset_caches(self) -> None:
        """Empties the prefix cache and the feature cache."""
        self.kv_cache.reset_prefix_cache()
        self._encoder_queue.cache.clear()

    def _accept(self, verified: Verified) -> list[list[int]]:
        """Emits tokens. For each sequence, the nodes at which one was chosen, root first."""
        paths: list[list[int]] = []
        for rows, tree, outcomes in zip(
            verified.batch, verified.trees, verified.outcomes, strict=True
        ):
            sequence, path = rows.sequence, []
            if tree is not None:
                is_after_prompt = bool(sequence.answer)
                path = accept(tree, partial(sequence.emit, outcomes))
                if sequence.awaits_grammar:
                    path.pop()  # nothing was chosen there, so it is the next step's root
                if is_after_prompt and path:
                    self._count_tree(sequence, tree, accepted=len(path) - 1)
                elif path:  # only now, since a preempted prompt takes its pages over again
                    self.statistics.reused_prompt_tokens += sequence.reused_prompt_tokens
            paths.append(path)
        return paths

    def _count_tree(self, sequence: Sequence, tree: Tree, accepted: int) -> None:
        sequence.stats.steps += 1
        sequence.stats.drafted += len(tree) - 1
        sequence.stats.accepted += accepted
        totals = self.statistics
        counts = totals.image_trees if sequence.prompt.images else totals.text_trees
        counts.add(tree, accepted)
        totals.opted_out_steps += sequence.request.speculate == 0

    def _commit(self, verified: Verified, paths: list[list[int]]) -> None:
        """Keeps the accepted rows in the KV cache, and hands on their aux states."""
        kept: dict[Sequence, list[int]] = {}
        accepted: list[Accepted] = []
        for rows, tree, path in zip(verified.batch, verified.trees, paths, strict=True):
            sequence, root = rows.sequence, rows.chain - 1
            offsets = list(range(rows.chain if tree is None else root))
            offsets += [root + node for node in path]
            if sequence.error or not offsets:
                continue
            # A prompt is worth keeping even if its answer has ended with the first token.
            is_reusable = self.limits.prefix_caching and rows.chain > 1
            for_draft = False
            if is_reusable or not sequence.finish_reason:
                kept[sequence] = offsets
                for_draft = not self.head.settle_ahead(sequence, len(offsets))
            own_rows = [rows.first + offset for offset in offsets]
            accepted.append(Accepted(sequence, sequence.num_computed_tokens, own_rows, for_draft))
        self.kv_cache.commit(kept)
        columns, backend = self.runner.aux_columns, self.target.backend
        hand_on(accepted, verified.aux, columns, self.head, self._observer, backend)
        self.kv_cache.publish([rows.sequence for rows in verified.batch if not rows.sequence.error])

    def _recover_from_oom(self, work: list[Work]) -> None:
        """Only a request that is too much alone fails."""
        logger.warning("A step of %d requests ran out of memory", len(work))
        if len(work) == 1:
            work[0].sequence.fail("the request needs more GPU memory than is free")
        else:
            self._scheduler.retry_in_halves(work)

    def _take_outputs(self) -> list[StepOutput]:
        outputs = [output for each in self.sequences.values() if (output := each.take_output())]
        for output in outputs:
            if output.completion:
                self.abort(output.request_id)
        return outputs


def _runner_class(target: Target) -> type[ModelRunner]:
    if not target.backend.is_async:
        return ModelRunner
    from tgi_eagle.engine.device_runner import DeviceRunner  # only then is Triton needed

    return DeviceRunner
