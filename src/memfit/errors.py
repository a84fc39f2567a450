"""The few kinds of error. The command line turns them into exit statuses."""

from typing import Any


class MemfitError(Exception):
    """Something went wrong that memfit can explain; the message says what to do."""


class InputError(MemfitError):
    """An option, an input file or a model cannot be used as it is."""


class DoesNotFit(MemfitError):
    """No way to run the job stays inside the budget; `smallest_budget_bytes` is one that works."""

    def __init__(self, message: str, smallest_budget_bytes: int) -> None:
        super().__init__(message)
        self.smallest_budget_bytes = smallest_budget_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        # Executors and process pools send errors back by pickling them.
        return type(self), (str(self), self.smallest_budget_bytes)
