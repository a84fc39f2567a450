"""The few kinds of error. The command line turns them into exit statuses."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_AS_KEYS = ContextVar("options_as_keys", default=False)
_FLAG = re.compile(r"`[^`]*`|(?<![\w/.-])--([a-z]+(?:-[a-z]+)*)(?![\w/-])")  # whole commands are in backticks


class MemfitError(Exception):
    """Something went wrong that memfit can explain; the message says what to do."""

    # Among several processes: 0 for its own fault, 1 for word of another's, 2 for another's silence.
    _remoteness = 0

    def __init__(self, *args: object) -> None:
        """A message names options as flags. A traceback, which no command prints, adds their keywords.

        The message itself is left alone, since it may quote a row or a path that looks like a flag.
        """
        super().__init__(*args)
        if flags := dict.fromkeys(filter(None, _FLAG.findall(str(self)))):
            keywords = (f"--{flag} is {flag.replace('-', '_')}=" for flag in flags)
            self.add_note(f"In Python, {', '.join(keywords)}")


class OtherRankError(MemfitError):
    """Another rank did not do its part, and may have more to say about why."""

    _remoteness = 1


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


def spelled(option: str) -> str:
    """An option's name for a message: `--top-k`, or `top_k` inside `options_as_keys`."""
    return option if _AS_KEYS.get() else f"--{option.replace('_', '-')}"


@contextmanager
def options_as_keys() -> Iterator[None]:
    """For work whose options came from a TOML table or a request, where there are no flags."""
    token = _AS_KEYS.set(True)
    try:
        yield
    finally:
        _AS_KEYS.reset(token)
