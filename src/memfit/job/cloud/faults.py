"""Tries a request again, and says why it failed.

A library's own message is never passed on, nor kept as a cause. It quotes the request's URL and the server's
answer, and those may hold a signature or a key.
"""

import re
import time
from collections.abc import Callable
from typing import Final, NamedTuple, TypeVar

from memfit.errors import InputError, MemfitError

T = TypeVar("T")

PAUSES_SECONDS = (0.25, 1, 2, 4, 8, 16)
_CAUSES: Final = {
    "certificate": "its certificate is not trusted",
    "dns error": "its host name cannot be resolved",
    "name or service": "its host name cannot be resolved",
    "name resolution": "its host name cannot be resolved",
    "refused": "it refuses connections",
    "timed out": "it does not answer in time",
}


class StorageUnavailable(MemfitError):
    """The fault may pass, and has not."""


class AccessDenied(InputError):
    """The credentials are missing, wrong or not enough."""


class NoSuchObject(InputError):
    """There is nothing under that name."""


class ObjectChanged(InputError):
    """The object is not the version that the request named, or exists though the request wanted none."""


class Fault(NamedTuple):
    error: MemfitError
    may_pass: bool = False
    pause_seconds: float = 0  # if the server asks for one


def retried(call: Callable[[], T], explain: Callable[[Exception], Fault]) -> T:
    for pause_seconds in (*PAUSES_SECONDS, None):
        try:
            return call()
        except (MemfitError, MemoryError):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
                raise  # of our own disk
            fault = explain(error)
        if not fault.may_pass or pause_seconds is None:
            break
        time.sleep(max(pause_seconds, fault.pause_seconds))
    raise fault.error


def unavailable(what: str, status: int, said: str) -> Fault:
    """`said` is the library's message, in which the cause is looked for."""
    causes = (cause for words, cause in _CAUSES.items() if re.search(words, said, re.IGNORECASE))
    cause = f"it answers HTTP {status}" if status else next(causes, "the connection fails")
    advice = "check the network and the endpoint, and run the same command again"
    return Fault(
        StorageUnavailable(f"cannot {what}: the request was retried several times, but {cause}; {advice}"),
        True,
    )
