"""Recent pages of states, for the tokens that a prefix hit does not compute again."""

from collections import OrderedDict

from torch import Tensor


class StateCache:
    """A segmented LRU cache by page hash.

    Pages that have had a hit are protected from a flood of new ones. A system prompt stays in the
    KV cache for as long as it is in use, so its states would never come a second time.
    """

    def __init__(self, capacity_pages: int) -> None:
        self._capacity = capacity_pages
        # Each [page_size, layers * hidden_size], on the host. The least recently used come first.
        self._new: OrderedDict[bytes, Tensor] = OrderedDict()
        self._protected: OrderedDict[bytes, Tensor] = OrderedDict()

    def __len__(self) -> int:
        return len(self._new) + len(self._protected)

    def put(self, page_hash: bytes, states: Tensor) -> None:
        if page_hash not in self._protected:
            self._new[page_hash] = states
            self._new.move_to_end(page_hash)
            if len(self) > self._capacity:
                self._new.popitem(last=False)

    def last_pages(self, page_hashes: list[bytes]) -> list[Tensor]:
        """Those after the last one that is missing, in order."""
        found = []
        for page_hash in reversed(page_hashes):
            if page_hash in self._new:
                self._protected[page_hash] = self._new.pop(page_hash)
            if page_hash not in self._protected:
                break
            self._protected.move_to_end(page_hash)
            found.append(self._protected[page_hash])
        while len(self._protected) > self._capacity // 2:
            page_hash, states = self._protected.popitem(last=False)
            self._new[page_hash] = states
        return found[::-1]
