"""The KV cache manager: the one owner of the pages, of both networks' caches and of prefix caching.

It alone writes a sequence's page table, page hashes and `num_computed_tokens`.
"""

import hashlib
from array import array
from collections.abc import Iterable, Mapping

from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.pages import PagePool
from tgi_eagle.core.windowed_cache import WindowedKVCache
from tgi_eagle.core.windowed_pages import WindowedPagePool
from tgi_eagle.engine.limits import Limits
from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.engine.statistics import EngineStats
from tgi_eagle.layers.decoder import Decoder
from tgi_eagle.speculate.drafter import Drafter, DraftState
from tgi_eagle.speculate.head import SpeculativeHead


class KVCacheManager:
    def __init__(self, decoder: Decoder, head: SpeculativeHead, statistics: EngineStats) -> None:
        self.backend = decoder.backend
        self.page_size = decoder.backend.page_size
        self.pool = PagePool(0, self.page_size)
        self._decoder = decoder
        self._head = head
        self._statistics = statistics
        self._prefix_caching = False
        self._prefill_tokens = 0
        self._most_slot_bytes: int | None = None  # where the caches fill the memory

    @property
    def slot_bytes(self) -> int:
        return token_bytes(self._decoder, self._head.drafter)

    def budgeted_slot_bytes(self, limits: Limits) -> int:
        """With room for a later draft's KV cache."""
        return token_bytes(self._decoder, self._head.drafter, limits.set_aside.draft_slot_bytes)

    def configure(self, limits: Limits) -> None:
        """A new size starts over with empty caches."""
        self._prefix_caching = limits.prefix_caching
        self._prefill_tokens = limits.max_prefill_tokens
        self._most_slot_bytes = self.budgeted_slot_bytes(limits) if limits.fills_memory else None
        pages = -(-limits.cache_tokens // self.page_size)
        if pages * self.page_size != self.pool.capacity:
            self._create_caches(0)  # the old memory must be free before the new is taken
            if self.backend.is_async:
                self._decoder.memory()  # each rank empties its allocator's cache to measure
            self._create_caches(pages)

    def allocate(self, sequence: Sequence, nodes: int = 0) -> bool:
        """Pages for all its tokens and a tree of this size. Without the room, nothing changes.

        Layers that keep only their window get pages as far as the next step can write.
        """
        # One more for the token that this step chooses, whose draft entry is written at once.
        slots = len(sequence.tokens) + 1
        if nodes:
            slots += self._head.lookahead(nodes)
        written = len(sequence.tokens) + nodes
        if not sequence.is_decoding:
            written = sequence.num_computed_tokens + next_chunk(sequence, self._prefill_tokens)
        return self.pool.grow(sequence.table, slots, written)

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
            self.pool.slide(table, sequence.num_computed_tokens)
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
        published = hashes[: self.pool.longest_hit(hashes)]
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
            is_sound = not (sequence.draft.is_stale or sequence.draft.predates_drafter)
            if pages > sequence.num_published_pages and is_sound:
                hashes = self._page_hashes(sequence, pages)
                for index in range(sequence.num_published_pages, pages):
                    self.pool.publish(sequence.table.pages[index], hashes[index])
                sequence.num_published_pages = pages

    def reset_prefix_cache(self) -> None:
        self.pool.withdraw_all()

    def check_room(self, drafter: Drafter | None) -> None:
        """Fails unless its KV cache fits in the place of the present drafter's."""
        growth = (token_bytes(self._decoder, drafter) - self.slot_bytes) * self.pool.capacity
        if growth <= 0:
            return
        if self._most_slot_bytes is None:
            room, advice = self._decoder.memory()[0], ""
        else:  # what is free now belongs to the largest step
            room = (self._most_slot_bytes - self.slot_bytes) * self.pool.capacity
            advice = "; restart the server with it"
        if growth > room:
            raise SetupError(
                f"its KV cache needs {growth / 1e6:.0f} MB more than the old draft's, and there is "
                f"room for {room / 1e6:.0f}{advice}"
            )

    def swap_head(self, head: SpeculativeHead, sequences: list[Sequence]) -> None:
        """The new drafter gets the old one's KV cache, or else one with zeros for these."""
        old_head, self._head = self._head, head
        old, new = old_head.drafter, head.drafter
        running = [sequence for sequence in sequences if sequence.num_computed_tokens]
        self.pool.withdraw_all()  # or a hot prefix would keep the old draft's entries for ever
        is_kept = old is not None and new is not None and new.take_cache(old)
        can_join = True
        if is_kept:
            old_head.draft_extend(running)  # so that no slot is left unwritten
        else:
            if old is not None:
                old.allocate(0)  # the old memory must be free before the new is taken
                old.bind(self._decoder.create_kv_cache(0))  # and its graphs gone before any capture
            if new is not None:
                new.allocate(self._slots)
                can_join = new.zero_entries(self.backend.indices(self._held_slots()))
        if new is not None:
            new.bind(self.target)
        for sequence in running:
            sequence.draft = DraftState(
                is_stale=sequence.draft.is_stale if is_kept else not can_join,
                predates_drafter=True,
                awaits_aux=bool(head.aux_layer_ids),
            )

    def check_integrity(self, sequences: Iterable[Sequence]) -> None:
        """Fails unless these hold exactly the pages that the pool has given out."""
        self.pool.check_integrity([sequence.table for sequence in sequences])

    def _create_caches(self, pages: int) -> None:
        """`pages` for each group of layers."""
        groups = self._decoder.layer_groups
        slots = pages * self.page_size * (1 if groups is None else groups.count)
        self._slots = slots
        self.target = self._decoder.create_kv_cache(slots, windowed=groups is not None)
        if groups is None:
            self.pool = PagePool(pages, self.page_size)
        else:
            assert isinstance(self.target, WindowedKVCache)
            self.pool = WindowedPagePool(pages, groups, self.target.queue_mapping)
        if self._head.drafter is not None:
            self._head.drafter.allocate(slots)
            self._head.drafter.bind(self.target)

    def _held_slots(self) -> list[int]:
        size = self.page_size
        return [page * size + offset for page in self.pool.holders for offset in range(size)]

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


def token_bytes(decoder: Decoder, drafter: Drafter | None, least_draft_bytes: int = 0) -> int:
    """The memory that both networks' caches take for each of `Limits.cache_tokens`."""
    draft_bytes = max(0 if drafter is None else drafter.slot_bytes, least_draft_bytes)
    if (groups := decoder.layer_groups) is None:
        return decoder.slot_bytes + draft_bytes
    layer_bytes = decoder.slot_bytes // len(decoder.spec.layers)
    return groups.count * (groups.size * layer_bytes + draft_bytes)


def next_chunk(sequence: Sequence, budget: int) -> int:
    """Up to `budget` uncomputed tokens, or more to reach the end of a bidirectional image."""
    end = sequence.num_computed_tokens + min(sequence.num_uncomputed_tokens, budget)
    for span in sequence.prompt.bidirectional:
        if span.start < end < span.stop:
            end = span.stop
    return end - sequence.num_computed_tokens
