"""The part of the budget for requests, from their first byte in to their last byte out."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Final

from memfit.memory.sizes import format_size
from memfit.serve.server.refusals import Overloaded, TooLarge

_LOOK_SECONDS: Final = 0.05  # a look at the process's size for each request would be a tenth of its cost


class _Stock:
    """An amount that models draw on. Each has a floor that the others cannot take."""

    def __init__(self, total: int, floor: int, names: Collection[str]) -> None:
        self.taken = Counter[str]()
        self.share(total, floor, names)

    def share(self, total: int, floor: int, names: Collection[str]) -> None:
        """What is taken stays taken, even by a model that is no longer among `names`."""
        self.total, self._floors = total, dict.fromkeys(names, floor)
        self.taken = Counter(dict.fromkeys(names, 0) | +self.taken)
        self.most = total - floor * (len(names) - 1)

    def has(self, name: str, more: int) -> bool:
        floors = self._floors
        others = sum(max(floors.get(other, 0), taken) for other, taken in self.taken.items() if other != name)
        return others + self.taken[name] + more <= self.total


class QueueAllowance:
    def __init__(
        self,
        names: Collection[str],
        size_bytes: int,
        floor_bytes: int,
        requests: int,
        is_swollen: Callable[[], bool] = bool,
    ) -> None:
        """`is_swollen` says whether the process has really outgrown its plan, whatever is counted here."""
        self.size = _Stock(size_bytes, floor_bytes, names)
        self._most_requests = requests
        self.requests = _Stock(*self._request_shares(names), names)
        self._is_swollen, self._next_look = is_swollen, 0.0

    def resize(self, names: Collection[str], size_bytes: int, floor_bytes: int) -> None:
        self.size.share(size_bytes, floor_bytes, names)
        self.requests.share(*self._request_shares(names), names)

    def _request_shares(self, names: Collection[str]) -> tuple[int, int]:
        return max(self._most_requests, len(names)), max(1, self._most_requests // (4 * len(names)))

    @property
    def held_bytes(self) -> int:
        return sum(self.size.taken.values())

    def emptiest(self, names: Iterable[str]) -> str:
        stocks = self.size, self.requests
        return min(names, key=lambda name: max(stock.taken[name] / stock.total for stock in stocks))

    def admit(self, name: str) -> "Hold":
        if self.held_bytes and (now := time.monotonic()) >= self._next_look:
            if self._is_swollen():
                raise Overloaded("the server's memory is full: try again shortly")
            self._next_look = now + _LOOK_SECONDS
        return Hold(self, name)


class Hold:
    """One request's share."""

    def __init__(self, allowance: QueueAllowance, name: str) -> None:
        self._size, self._requests = allowance.size, allowance.requests
        self._name: str | None = None
        self.size_bytes = 0
        self.move(name)

    def move(self, name: str) -> None:
        """Start again, from no bytes, as a request to `name`."""
        self.release()
        if not self._requests.has(name, 1):
            raise Overloaded(f"{name} has too many requests waiting: try again shortly")
        self._requests.taken[name] += 1
        self._name = name

    def grow(self, more_bytes: int) -> None:
        assert self._name is not None
        if more_bytes > 0 and self.size_bytes + more_bytes > self._size.most:
            raise TooLarge(
                f"the request and its answer need more than the {format_size(self._size.most)} that the "
                "budget leaves for one: send fewer inputs at a time"
            )
        if more_bytes > 0 and not self._size.has(self._name, more_bytes):
            raise Overloaded(f"the memory for {self._name}'s queue is full: try again shortly")
        self._size.taken[self._name] += more_bytes
        self.size_bytes += more_bytes

    def release(self) -> None:
        if self._name is not None:
            self._size.taken[self._name] -= self.size_bytes
            self._requests.taken[self._name] -= 1
        self._name, self.size_bytes = None, 0
