"""Holds numpy's matrix library to the calling thread.

Its own threads ignore --threads and the CPU quota, and spin between our many small products: on a busy
machine that makes a step ten times as slow. A command has switched them off before numpy was imported.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from memfit.memory.allocator import is_settled

_lock, _limit, _users = threading.Lock(), ExitStack(), 0


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The setting is the whole process's, so the last user to leave restores it."""
    global _users
    with _lock:
        if not _users and not is_settled():
            _limit.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
