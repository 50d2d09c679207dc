"""The page pool of a model whose sliding window layers keep only their window."""

import heapq
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from tgi_eagle.core.layer_groups import LayerGroups
from tgi_eagle.core.pages import PagePool, PageTable


class WindowedPagePool(PagePool):
    """One pool for all groups of layers, so that long and short sequences use the same memory.

    Tables list the first group's pages. Each of those may have *window pages*, one for each other
    group, which a table holds only while its rows can see them. They then stay idle, for prefix
    hits, until the room is needed. Among the idle, the window pages of `page` are `~page`.

    `capacity` and `free_slots` count tokens that are stored for all groups.
    """

    def __init__(
        self, pages: int, groups: LayerGroups, on_mapping: Callable[[int, Sequence[int]], None]
    ) -> None:
        """`pages` for each group. `on_mapping` is told each page's new window pages."""
        super().__init__(pages * groups.count, groups.page_size)
        self.capacity = pages * groups.page_size
        self.window_holders: Counter[int] = Counter()
        self._groups = groups
        self._on_mapping = on_mapping
        self._window_pages: dict[int, list[int]] = {}

    @property
    def free_pages(self) -> int:
        held = len(self.holders) + (self._groups.count - 1) * len(self.window_holders)
        return self._pages - held

    @property
    def free_slots(self) -> int:
        return self.free_pages // self._groups.count * self.page_size

    def grow(self, table: PageTable, slots: int, written: int = 0) -> bool:
        new = range(table.window.stop, -(-written // self.page_size))
        missing = max(0, -(-slots // self.page_size) - len(table.pages))
        if missing + (self._groups.count - 1) * len(new) > self.free_pages:
            return False
        super().grow(table, slots)
        for index in new:
            page = table.pages[index]
            self._window_pages[page] = [self._take() for _ in range(self._groups.count - 1)]
            self._on_mapping(page, self._window_pages[page])
            self._hold_window(page)
        if new:
            table.window = range(table.window.start, new.stop)
        return True

    def slide(self, table: PageTable, position: int) -> None:
        first, window = self._groups.first_visible_page(position), table.window
        if first > window.start:
            for page in table.pages[window.start : first]:
                self._release_window(page)
            table.window = range(first, window.stop)

    def publish(self, page: int, key: bytes) -> None:
        """It takes the key from a page that has lost its window pages, which no hit can end on."""
        if page in self._window_pages and self._page_by_key.get(key) not in self._window_pages:
            self._page_by_key.pop(key, None)
        super().publish(page, key)

    def longest_hit(self, keys: Sequence[bytes]) -> int:
        """The row of the last cached token, which runs again, must find its whole window."""
        longest = run_start = 0  # of the latest pages that all have their window pages
        for index, key in enumerate(keys[: super().longest_hit(keys)]):
            if self._page_by_key[key] not in self._window_pages:
                run_start = index + 1
            elif run_start <= self._first_needed(index + 1):
                longest = index + 1
        return longest

    def share(self, table: PageTable, keys: Iterable[bytes]) -> None:
        super().share(table, keys)
        table.window = range(self._first_needed(len(table.pages)), len(table.pages))
        for page in table.pages[table.window.start :]:
            self._hold_window(page)

    def check_integrity(self, tables: Collection[PageTable]) -> None:
        super().check_integrity(tables)
        held = Counter(table.pages[index] for table in tables for index in table.window)
        assert held == self.window_holders, "window pages are held outside any table's window"
        idle = [~entry for entry in self._idle if entry < 0]
        assert sorted([*held, *idle]) == sorted(self._window_pages), "window pages are lost"
        assert self._window_pages.keys().isdisjoint(self._blank), "a blank page has window pages"

    def _first_needed(self, pages: int) -> int:
        return self._groups.first_visible_page(pages * self.page_size - 1)

    def _hold_window(self, page: int) -> None:
        self._idle.pop(~page, None)
        self.window_holders[page] += 1

    def _release_window(self, page: int) -> None:
        self.window_holders[page] -= 1
        if not self.window_holders[page]:
            del self.window_holders[page]
            self._idle[~page] = None

    def _release_last(self, table: PageTable) -> None:
        last, window = len(table.pages) - 1, table.window
        if last in window:
            self._release_window(table.pages[last])
        if last < window.stop:
            table.window = range(min(window.start, last), last)
        super()._release_last(table)

    def _evict(self, entry: int) -> None:
        if entry < 0:
            self._drop_window(~entry)
        else:
            super()._evict(entry)

    def _give_back(self, page: int) -> None:
        if page in self._window_pages:
            self._drop_window(page)
        super()._give_back(page)

    def _drop_window(self, page: int) -> None:
        del self._idle[~page]
        for window_page in self._window_pages.pop(page):
            heapq.heappush(self._blank, window_page)

    def _pages_in_use(self) -> list[int]:
        listed = [page for page in super()._pages_in_use() if page >= 0]
        return listed + [page for pages in self._window_pages.values() for page in pages]
