"""One sequence's latest states, which go to the host a page at a time and without a wait."""

import torch
from torch import Tensor

from tgi_eagle.engine.sequence import Sequence
from tgi_eagle.learn.state_cache import StateCache
from tgi_eagle.learn.traffic import LOOKBACK

# Of a prompt's last tokens. Another prompt may share its start, and have its window there.
_CACHED_PROMPT_TOKENS = 4 * LOOKBACK
_HELD_STEPS = 4  # Rows are views, which keep their whole step's alive until they are copied.


def to_host(rows: Tensor) -> Tensor:
    """A copy in bfloat16. A GPU's goes to pinned memory, and arrives later."""
    if rows.is_cuda:
        return rows.bfloat16().to("cpu", non_blocking=True)
    return rows.to(torch.bfloat16, copy=True)


class StateWindow:
    """The states from `start` to `stop`. A page never changes, so others may share it."""

    def __init__(self, sequence: Sequence, cache: StateCache) -> None:
        self._sequence, self._cache = sequence, cache
        self._page_size = sequence.table.page_size
        self.pages: list[Tensor] = []  # each [page_size, layers * hidden_size], on the host
        self._tail: list[Tensor] = []  # less than a page of rows, where they were computed
        skipped = max(0, len(sequence.prompt.tokens) - _CACHED_PROMPT_TOKENS)
        self.start = self.stop = skipped - skipped % self._page_size
        self._next_offer = 0  # the number of the first page that the cache has not been offered
        self._has_begun = False

    def extend(self, start: int, aux: Tensor) -> None:
        """Rows that it has already, as after a preemption, are passed over."""
        if start > self.stop or not self._has_begun:
            self._resume(start)
        stop = start + aux.shape[0]
        if stop > self.stop:
            self._tail.append(aux if start == self.stop else aux[self.stop - start :])
            self.stop = stop
            is_prompt = start < len(self._sequence.prompt.tokens)  # and so from a large step
            has_full_page = stop - self.start >= (len(self.pages) + 1) * self._page_size
            if has_full_page or len(self._tail) > _HELD_STEPS or is_prompt:
                self._move_full_pages()
        self.offer_pages()

    def offer_pages(self) -> None:
        """To the cache, once the prefix cache has named them."""
        hashes, first = self._sequence.page_hashes, self.start // self._page_size
        for number in range(
            max(first, self._next_offer), min(len(hashes), first + len(self.pages))
        ):
            self._cache.put(hashes[number], self.pages[number - first])
            self._next_offer = number + 1

    def drop_before(self, position: int) -> None:
        count = min((position - self.start) // self._page_size, len(self.pages))
        if count > 0:
            del self.pages[:count]
            self.start += count * self._page_size

    def host_rows(self) -> list[Tensor]:
        """All of them, in parts."""
        return self.pages + ([to_host(torch.cat(self._tail))] if self._tail else [])

    def _move_full_pages(self) -> None:
        rows = self._tail[0] if len(self._tail) == 1 else torch.cat(self._tail)
        parts = list(rows.split(self._page_size))
        self._tail = [parts.pop().clone()] if len(rows) % self._page_size else []
        self.pages += map(to_host, parts)

    def _resume(self, start: int) -> None:
        """After a prefix hit, whose last token has run again."""
        self._has_begun = True
        hashes, reused = self._sequence.page_hashes, -(-start // self._page_size)
        wanted = hashes[max(0, reused - LOOKBACK // self._page_size) : reused]
        # Also if they lie before the window: that keeps them cached for a shorter question.
        cached = self._cache.last_pages(wanted) if reused <= len(hashes) else []
        if start > self.stop:
            self.pages, self._tail, self._next_offer = cached, [], reused
            self.stop = reused * self._page_size
            self.start = self.stop - len(cached) * self._page_size
