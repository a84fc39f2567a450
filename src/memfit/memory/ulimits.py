"""`ulimit -v` and `-d`, which cap what one process may map, whether or not it uses it."""

import resource
from dataclasses import dataclass
from typing import Final

from memfit.errors import DoesNotFit
from memfit.memory.meter import process_bytes
from memfit.memory.sizes import MIB, format_size

# Each limit, the row of /proc/self/status that it caps, and that row once numpy and Arrow are imported.
_KINDS: Final = (
    ("ulimit -v", resource.RLIMIT_AS, "VmSize", 232 * MIB),
    ("ulimit -d", resource.RLIMIT_DATA, "VmData", 80 * MIB),
)
# Mapped later and hardly touched: the matrix library's buffer and late imports, and each thread's stack.
_IDLE_BYTES, _THREAD_BYTES = 56 * MIB, 12 * MIB
_LARGEST_MAPPING_BYTES: Final = 1024 * MIB  # torch's libraries


@dataclass(frozen=True)
class Ulimit:
    name: str
    limit_bytes: int
    mapped_bytes: int
    importing_bytes: int

    def room_bytes(self, threads: int) -> int:
        """How much more memory a job can take and use."""
        return self.limit_bytes - self.mapped_bytes - _IDLE_BYTES - threads * _THREAD_BYTES

    @property
    def is_near(self) -> bool:
        """Whether it may be why something failed."""
        return self.limit_bytes - self.mapped_bytes < _LARGEST_MAPPING_BYTES

    def __str__(self) -> str:
        return f"the limit of {format_size(self.limit_bytes)} that `{self.name}` sets"


def tightest_ulimit() -> Ulimit | None:
    found = (
        Ulimit(name, limit, process_bytes(row), importing)
        for name, kind, row, importing in _KINDS
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    )
    return min(
        found, key=lambda one: one.limit_bytes - max(one.mapped_bytes, one.importing_bytes), default=None
    )


def require_room_for_imports() -> None:
    """A native library that cannot map its buffers as it loads ends the process without a word."""
    ulimit = tightest_ulimit()
    if ulimit and ulimit.limit_bytes < ulimit.importing_bytes:
        raise DoesNotFit(
            f"Python's libraries alone map about {format_size(ulimit.importing_bytes)}, which is over "
            f"{ulimit}: raise or remove it, and limit memory with --budget",
            ulimit.importing_bytes,
        )
