"""The KV cache manager: the one owner of the pages, of both networks' caches and of prefix caching.

It alone writes a sequence's page table, page hashes and `num_computed_tokens`.
"""

import hashlib
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile

from tgi_eagle.core.pages import PagePool
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate.drafter import DraftState
from tgi_eagle.speculate.head import SpeculativeHead


class KVCacheManager:
    def __init__(self, decoder: Decoder, head: SpeculativeHead, statistics: EngineStats) -> None:
        self.page_size = decoder.backend.page_size
        self.slot_bytes = decoder.slot_bytes + (head.drafter.slot_bytes if head.drafter else 0)
        self.pool = PagePool(0, self.page_size)
        self._decoder = decoder
        self._head = head
        self._statistics = statistics
        self._prefix_caching = False

    def configure(self, limits: Limits) -> None:
        """A new size starts over with empty caches."""
        self._prefix_caching = limits.prefix_caching
        pool = PagePool(-(-limits.cache_tokens // self.page_size), self.page_size)
        if pool.capacity != self.pool.capacity:
            self.pool = pool
            self._create_caches(0)  # the old memory must be free before the new is taken
            if self._decoder.backend.is_async:
                self._decoder.memory()  # each rank empties its allocator's cache to measure
            self._create_caches(pool.capacity)

    def allocate(self, sequence: Sequence, nodes: int = 0) -> bool:
        """Pages for all its tokens and a tree of this size. Without the room, nothing changes."""
        # One more for the token that this step chooses, whose draft entry is written at once.
        slots = len(sequence.tokens) + 1
        if nodes:
            slots += self._head.lookahead(nodes)
        return self.pool.grow(sequence.table, slots)

    def free(self, sequence: Sequence) -> None:
        self.pool.shrink(sequence.table, 0)
        sequence.num_computed_tokens = sequence.num_published_pages = 0
        sequence.draft = DraftState()

    def preempt(self, sequence: Sequence) -> None:
        """It will be recomputed when there is room."""
        if sequence.num_computed_tokens:
            self._statistics.preemptions += 1
        if not sequence.answer:
            sequence.reused_prompt_tokens = 0
        self.free(sequence)

    def commit(self, kept: Mapping[Sequence, list[int]]) -> None:
        """Closes the gaps between the kept rows, given as offsets from the computed tokens."""
        moves = []
        for sequence, offsets in kept.items():
            start, table = sequence.num_computed_tokens, sequence.table
            for index, offset in enumerate(offsets):
                if offset != index:
                    moves.append((table.slot(start + offset), table.slot(start + index)))
            sequence.num_computed_tokens += len(offsets)
            self.pool.shrink(table, len(sequence.tokens))  # what only rejected nodes needed
        self.target.queue_moves(moves)

    def reusable_hashes(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that it could take over. Its last token must run, for the logits."""
        if not self._prefix_caching or sequence.unscored_prompt:
            return []
        return self._page_hashes(sequence, (len(sequence.tokens) - 1) // self.page_size)

    def reuse_prefix(self, sequence: Sequence) -> None:
        """Skips ahead if published pages reach further than it has got."""
        hashes, before = self.reusable_hashes(sequence), sequence.num_computed_tokens
        next_page = (before + 1) // self.page_size
        if next_page >= len(hashes) or not self.pool.is_published(hashes[next_page]):
            return
        published = list(takewhile(self.pool.is_published, hashes))
        if len(published) <= next_page:
            return
        self.free(sequence)
        self.pool.share(sequence.table, published)
        sequence.num_published_pages = len(published)
        # The last cached token runs again: the draft's next entry needs its aux states.
        sequence.num_computed_tokens = len(published) * self.page_size - 1
        if not sequence.answer:
            sequence.reused_prompt_tokens += sequence.num_computed_tokens - before

    def publish(self, sequences: list[Sequence]) -> None:
        """Offers to others the pages that are full in both networks' caches."""
        if not self._prefix_caching:
            return
        head = self._head
        # A chat's next turn will want the pages that an idle draft has yet to fill.
        head.draft_extend(
            each
            for each in sequences
            if each.finish_reason
            and head.uncached(each) > each.num_computed_tokens % self.page_size
        )
        for sequence in sequences:
            pages = (sequence.num_computed_tokens - head.uncached(sequence)) // self.page_size
            if pages > sequence.num_published_pages and not sequence.draft.is_stale:
                hashes = self._page_hashes(sequence, pages)
                for index in range(sequence.num_published_pages, pages):
                    self.pool.publish(sequence.table.pages[index], hashes[index])
                sequence.num_published_pages = pages

    def reset_prefix_cache(self) -> None:
        self.pool.withdraw_all()

    def check_integrity(self, sequences: Iterable[Sequence]) -> None:
        """Fails unless these hold exactly the pages that the pool has given out."""
        held = Counter(page for sequence in sequences for page in sequence.table.pages)
        self.pool.check_integrity(held)

    def _create_caches(self, slots: int) -> None:
        self.target = self._decoder.create_kv_cache(slots)
        if self._head.drafter is not None:
            self._head.drafter.allocate(slots)

    def _page_hashes(self, sequence: Sequence, pages: int) -> list[bytes]:
        """Each covers all that its page depends on: the adapter, the tokens and images so far."""
        hashes, size = sequence.page_hashes, self.page_size
        for start in range(len(hashes) * size, pages * size, size):
            digest = hashlib.sha256(hashes[-1] if hashes else sequence.request.adapter.to_bytes(4))
            digest.update(array("q", sequence.tokens[start : start + size]))
            for placed in sequence.prompt.images_between(start, start + size):
                digest.update(placed.image.digest)
            hashes.append(digest.digest())
        return hashes[:pages]
