"""Lets a sequence start from the pages of earlier ones that began alike."""

import hashlib
from array import array

from tgi_eagle.core.pages import PagePool
from tgi_eagle.engine.sequence import Sequence


class PrefixCache:
    """A page's key covers all that it depends on: the adapter, and the tokens and images so far."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool

    def reusable_keys(self, sequence: Sequence) -> list[bytes]:
        """Of the pages that it could take over. Its last token must run, for the logits."""
        if sequence.unscored_prompt:
            return []
        pages = (len(sequence.context.tokens) - 1) // self._pool.page_size
        return self._keys(sequence, pages)[:pages]

    def restore(self, sequence: Sequence) -> None:
        """Starts a sequence that holds no pages as far along as the cache allows."""
        table = sequence.context.table
        self._pool.share(table, self.reusable_keys(sequence))
        sequence.published_pages = len(table.pages)
        # The last cached token runs again: the draft's next entry needs its aux states.
        sequence.cached = max(0, len(table.pages) * table.page_size - 1)

    def publish(self, sequence: Sequence, unseen: int) -> None:
        """A page serves both networks, so it waits for the tokens that the draft has not seen."""
        full_pages = (sequence.cached - unseen) // self._pool.page_size
        if full_pages > sequence.published_pages and not sequence.context.draft_is_stale:
            keys = self._keys(sequence, full_pages)
            for index in range(sequence.published_pages, full_pages):
                self._pool.publish(sequence.context.table.pages[index], keys[index])
            sequence.published_pages = full_pages

    def _keys(self, sequence: Sequence, at_least: int) -> list[bytes]:
        keys, context, size = sequence.page_keys, sequence.context, self._pool.page_size
        for start in range(len(keys) * size, at_least * size, size):
            key = hashlib.sha256(keys[-1] if keys else sequence.request.adapter.to_bytes(4))
            key.update(array("q", context.tokens[start : start + size]))
            for placed in context.prompt.images_between(start, start + size):
                key.update(placed.image.digest)
            keys.append(key.digest())
        return keys
