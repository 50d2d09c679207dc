"""The page pool (block pool) of the paged KV cache: who holds which page."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile


@dataclass
class PageTable:
    """One sequence's pages, in order."""

    page_size: int
    pages: list[int] = field(default_factory=list)
    window: range = range(0)  # the indices in `pages` that it holds for sliding window layers too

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
        self._pages = pages
        # Lowest first, so that memory is touched only as far as the load needs.
        self._blank = list(range(pages))
        self._idle: OrderedDict[int, None] = OrderedDict()  # published, the longest unheld first
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}
        self._withdrawn: set[int] = set()  # while they were held, and so perhaps still shared

    @property
    def free_pages(self) -> int:
        return self._pages - len(self.holders)

    @property
    def free_slots(self) -> int:
        return self.free_pages * self.page_size

    def grow(self, table: PageTable, slots: int, written: int = 0) -> bool:
        """Gives `table` room for `slots` entries, or changes nothing and returns False.

        Layers that keep only their window get room as far as the first `written` of them.
        """
        missing = -(-slots // self.page_size) - len(table.pages)
        if missing > self.free_pages:
            return False
        for _ in range(missing):
            self._hold(table, self._take())
        return True

    def shrink(self, table: PageTable, slots: int) -> None:
        """Takes back the pages that the first `slots` entries do not need."""
        # From the end, so that a prefix outlives its continuations.
        while len(table.pages) > -(-slots // self.page_size):
            self._release_last(table)

    def slide(self, table: PageTable, position: int) -> None:
        """Takes back what no row from `position` on can see, which without windows is nothing."""

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_by_key:
            self._page_by_key[key], self._key_by_page[page] = page, key

    def is_published(self, key: bytes) -> bool:
        return key in self._page_by_key

    def longest_hit(self, keys: Sequence[bytes]) -> int:
        """How many of these, from the first, a table could share and go on from."""
        return len(list(takewhile(self.is_published, keys)))

    def share(self, table: PageTable, keys: Iterable[bytes]) -> None:
        """Gives an empty table the pages that are published under these keys."""
        for key in keys:
            self._hold(table, self._page_by_key[key])

    def withdraw_all(self) -> None:
        for page in list(self._key_by_page):
            self._withdraw(page)

    def check_integrity(self, tables: Collection[PageTable]) -> None:
        """Fails unless these hold exactly the pages that it has given out."""
        held = Counter(page for table in tables for page in table.pages)
        assert held == self.holders, "a page is held by nobody, or by a table that has let it go"
        pages = sorted([*self._pages_in_use(), *self._blank])
        assert pages == list(range(self._pages)), "a page is lost, or doubled"
        shared = {page for page, holders in held.items() if holders > 1}
        published = self._key_by_page.keys() | self._withdrawn
        assert shared <= published, "a page is shared, but was never published"

    def _take(self) -> int:
        if not self._blank:
            self._evict(next(iter(self._idle)))
        return heapq.heappop(self._blank)

    def _give_back(self, page: int) -> None:
        heapq.heappush(self._blank, page)

    def _hold(self, table: PageTable, page: int) -> None:
        self._idle.pop(page, None)
        self.holders[page] += 1
        table.pages.append(page)

    def _release_last(self, table: PageTable) -> None:
        page = table.pages.pop()
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        self._withdrawn.discard(page)
        if page in self._key_by_page:
            self._idle[page] = None
        else:
            self._give_back(page)

    def _evict(self, entry: int) -> None:
        self._withdraw(entry)

    def _withdraw(self, page: int) -> None:
        key = self._key_by_page.pop(page)
        if self._page_by_key.get(key) == page:  # a pool with windows may have given it to another
            del self._page_by_key[key]
        if page in self._idle:
            del self._idle[page]
            self._give_back(page)
        else:
            self._withdrawn.add(page)

    def _pages_in_use(self) -> list[int]:
        return [*self.holders, *self._idle]
