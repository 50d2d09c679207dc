"""Decides what each sequence runs in a step, and finds it the pages."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tgi_eagle.core.pages import PagePool
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.prefix_cache import PrefixCache
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats


class Work(NamedTuple):
    sequence: Sequence
    tokens: int  # a chunk of the prompt, or the root of a tree
    nodes: int  # draft nodes below that root


class Scheduler:
    def __init__(
        self, pool: PagePool, lookahead: Callable[[int], int], statistics: EngineStats
    ) -> None:
        self.prefixes = PrefixCache(pool)
        self._pool = pool
        self._lookahead = lookahead
        self._statistics = statistics

    def schedule(self, sequences: Iterable[Sequence], limits: Limits) -> list[Work]:
        """Serves the oldest first. The others wait, and may lose their cache to an older one."""
        queue = sorted(sequences, key=lambda sequence: sequence.arrival)
        budget = limits.max_prefill_tokens
        work: list[Work] = []
        for index, sequence in enumerate(queue[: limits.max_batch_size]):
            if not sequence.decoding and budget <= 0:
                continue
            if limits.prefix_caching and not sequence.cached and not self._restore(sequence, work):
                continue
            if not self._reserve(sequence, younger=queue[index + 1 :]):
                break
            tokens = 1 if sequence.decoding else _chunk(sequence, budget)
            budget -= 0 if sequence.decoding else tokens
            work.append(Work(sequence, tokens, 0))
        # Trees come last, so that speculation never takes a page that a sequence needs.
        return [item._replace(nodes=self._reserve_tree(item.sequence)) for item in work]

    def trim(self, sequence: Sequence) -> None:
        """Takes back the pages that only rejected nodes needed."""
        self._pool.shrink(sequence.context.table, len(sequence.context.tokens))

    def evict(self, sequence: Sequence) -> None:
        self._pool.shrink(sequence.context.table, 0)
        sequence.cached = sequence.published_pages = 0

    def _restore(self, sequence: Sequence, older: list[Work]) -> bool:
        """Returns False if it had better wait: an older one is computing all its pages."""
        self.evict(sequence)  # it may hold blank pages, from waiting for the vision tower
        keys = self.prefixes.reusable_keys(sequence)
        if keys and not self._pool.is_published(keys[-1]):
            prefilling = (item.sequence for item in older if not item.sequence.decoding)
            if any(other.page_keys[len(keys) - 1 : len(keys)] == keys[-1:] for other in prefilling):
                return False
        self.prefixes.restore(sequence)
        if not sequence.answer:
            sequence.reused_prompt_tokens = sequence.cached
            self._statistics.reused_prompt_tokens += sequence.cached
        return True

    def _reserve(self, sequence: Sequence, younger: list[Sequence]) -> bool:
        # One more for the token that this step chooses, whose draft entry is written at once.
        while not self._pool.grow(sequence.context.table, len(sequence.context.tokens) + 1):
            holders = [other for other in younger if other.context.table.pages]
            if not holders:
                return False
            self._statistics.preemptions += bool(holders[-1].cached)
            self.evict(holders[-1])
        return True

    def _reserve_tree(self, sequence: Sequence) -> int:
        nodes = sequence.draft_nodes if sequence.decoding and sequence.remaining > 1 else 0
        slots = len(sequence.context.tokens) + 1 + self._lookahead(nodes)
        return nodes if self._pool.grow(sequence.context.table, slots) else 0


def _chunk(sequence: Sequence, budget: int) -> int:
    """Up to `budget` uncached tokens, or more to reach the end of a bidirectional image."""
    end = sequence.cached + min(sequence.uncached, budget)
    for span in sequence.context.prompt.bidirectional:
        if span.start < end < span.stop:
            end = span.stop
    return end - sequence.cached
