"""What the server says on stderr. It goes on serving if that has been closed, or its disk is full."""

import sys
from contextlib import suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Log:
    quiet: bool

    def say(self, message: str) -> None:
        if not self.quiet:
            self.error(message)

    def error(self, message: str) -> None:
        if sys.stderr is not None:
            with suppress(OSError):
                print(message, file=sys.stderr, flush=True)
