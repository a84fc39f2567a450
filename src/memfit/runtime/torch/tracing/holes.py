"""The free ranges of an address space, as best-fit allocators keep them."""

from bisect import bisect_left, insort


class Holes:
    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # size, start
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> tuple[int, int] | None:
        """Remove the smallest hole of at least `size`, and give its start and end."""
        place = bisect_left(self._by_size, (size, 0))
        return self._remove(self._by_size[place][1]) if place < len(self._by_size) else None

    def take_ending_at(self, end: int) -> int:
        """Remove the hole that ends there, and give its start; `end` itself if there is none."""
        return self._remove(self._start_of[end])[0] if end in self._start_of else end

    def give(self, start: int, end: int) -> None:
        """Free a range, joining it to its neighbours."""
        start = self.take_ending_at(start)
        if end in self._end_of:
            end = self._remove(end)[1]
        if start < end:
            self._end_of[start], self._start_of[end] = end, start
            insort(self._by_size, (end - start, start))

    def _remove(self, start: int) -> tuple[int, int]:
        end = self._end_of.pop(start)
        del self._start_of[end], self._by_size[bisect_left(self._by_size, (end - start, start))]
        return start, end
