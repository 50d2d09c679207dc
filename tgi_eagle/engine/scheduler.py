"""Decides what each sequence runs in a step, and finds it the pages."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from tgi_eagle.core.cache import PagePool
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    tokens: int  # a chunk of the prompt, or the root of a tree
    nodes: int  # draft nodes below that root


class Scheduler:
    def __init__(self, pool: PagePool, lookahead: Callable[[int], int]) -> None:
        self._pool = pool
        self._lookahead = lookahead

    def schedule(self, sequences: Iterable[Sequence], limits: Limits) -> list[Work]:
        """Serves the oldest first. The others wait, and may lose their cache to an older one."""
        queue = sorted(sequences, key=lambda sequence: sequence.arrival)
        budget = limits.max_prefill_tokens
        work: list[Work] = []
        for index, sequence in enumerate(queue[: limits.max_batch_size]):
            tokens = 1 if sequence.decoding else _chunk(sequence, budget)
            if tokens == 0:
                continue
            if not self._reserve(sequence, younger=queue[index + 1 :]):
                break
            budget -= 0 if sequence.decoding else tokens
            work.append(Work(sequence, tokens, 0))
        # Trees come last, so that speculation never takes a page that a sequence needs.
        return [item._replace(nodes=self._reserve_tree(item.sequence)) for item in work]

    def trim(self, sequence: Sequence) -> None:
        """Takes back the pages that only rejected nodes needed."""
        self._pool.shrink(sequence.context.table, len(sequence.context.tokens))

    def evict(self, sequence: Sequence) -> None:
        self._pool.shrink(sequence.context.table, 0)
        sequence.cached = 0

    def _reserve(self, sequence: Sequence, younger: list[Sequence]) -> bool:
        # One more for the token that this step chooses, whose draft entry is written at once.
        while not self._pool.grow(sequence.context.table, len(sequence.context.tokens) + 1):
            holders = [other for other in younger if other.context.table.pages]
            if not holders:
                return False
            self.evict(holders[-1])
        return True

    def _reserve_tree(self, sequence: Sequence) -> int:
        nodes = sequence.draft_nodes if sequence.decoding and sequence.remaining > 1 else 0
        slots = len(sequence.context.tokens) + 1 + self._lookahead(nodes)
        return nodes if self._pool.grow(sequence.context.table, slots) else 0


def _chunk(sequence: Sequence, budget: int) -> int:
    """Up to `budget` uncached tokens, or more to reach the end of a bidirectional image."""
    end = sequence.cached + min(sequence.uncached, max(budget, 0))
    for span in sequence.context.prompt.bidirectional:
        if span.start < end < span.stop:
            end = span.stop
    return end - sequence.cached
