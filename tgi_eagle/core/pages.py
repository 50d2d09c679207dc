"""The page pool (block pool) of the paged KV cache: who holds which page."""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class PageTable:
    """One sequence's pages, in order."""

    page_size: int
    pages: list[int] = field(default_factory=list)

    def slot(self, index: int) -> int:
        """The cache slot of the sequence's entry number `index`."""
        page, offset = divmod(index, self.page_size)
        return self.pages[page] * self.page_size + offset


class PagePool:
    """Hands out pages. The target's cache and the draft's share one numbering.

    A full page may be published under a key. Tables can then share it, and it keeps its content
    after the last of them has let go, until the room is needed.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.page_size = page_size
        self.capacity = pages * page_size
        self.holders: Counter[int] = Counter()
        # Lowest first, so that memory is touched only as far as the load needs.
        self._blank = list(range(pages))
        self._idle: dict[int, None] = {}  # published and not held, the longest idle first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free_slots(self) -> int:
        return (len(self._blank) + len(self._idle)) * self.page_size

    def grow(self, table: PageTable, slots: int) -> bool:
        """Gives `table` room for `slots` entries, or changes nothing and returns False."""
        missing = -(-slots // self.page_size) - len(table.pages)
        if missing * self.page_size > self.free_slots:
            return False
        for _ in range(missing):
            if not self._blank:
                self._withdraw(next(iter(self._idle)))
            self._hold(table, heapq.heappop(self._blank))
        return True

    def shrink(self, table: PageTable, slots: int) -> None:
        """Takes back the pages that the first `slots` entries do not need."""
        # From the end, so that a prefix outlives its continuations.
        while len(table.pages) > -(-slots // self.page_size):
            page = table.pages.pop()
            self.holders[page] -= 1
            if self.holders[page]:
                continue
            del self.holders[page]
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                heapq.heappush(self._blank, page)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def share(self, table: PageTable, keys: Iterable[bytes]) -> None:
        """Appends the pages that are published under these keys."""
        for key in keys:
            self._hold(table, self._page_by_key[key])

    def is_published(self, key: bytes) -> bool:
        return key in self._page_by_key

    def withdraw_all(self) -> None:
        for page in list(self._key_by_page):
            self._withdraw(page)

    def check_integrity(self, held: Counter[int]) -> None:
        """`held` counts the page tables that list each page."""
        assert held == self.holders, "a page is held by nobody, or by a table that has let it go"
        pages = sorted([*self.holders, *self._idle, *self._blank])
        assert pages == list(range(self.capacity // self.page_size)), "a page is lost, or doubled"
        shared = {page for page, holders in held.items() if holders > 1}
        assert shared <= self._key_by_page.keys(), "a page is shared, but was never published"

    def _hold(self, table: PageTable, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] += 1
        table.pages.append(page)

    def _withdraw(self, page: int) -> None:
        del self._page_by_key[self._key_by_page.pop(page)]
        if page in self._idle:
            del self._idle[page]
            heapq.heappush(self._blank, page)
