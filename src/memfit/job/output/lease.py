"""One record in a bucket, which only the job that holds it can change.

A bucket has no locks, only a write that fails if the object has changed since it was read. The holder
writes the record again every few seconds. Another job takes it over once it has seen no such write for a
while; should the first be alive after all, its next write fails, and it stops.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from memfit.errors import InputError, MemfitError
from memfit.job.cloud.bucket import StoredObject, bucket_of
from memfit.job.cloud.faults import ObjectChanged
from memfit.job.cloud.urls import Url
from memfit.job.output.packaging import Json

RENEW_SECONDS = 4.0
_SILENT_RENEWALS: Final = 5
_VERSION: Final = 1


class LeaseLost(MemfitError):
    """Another job has taken the output."""


class Lease:
    def __init__(self, url: Url, name: str) -> None:
        self._bucket, self._url, self._name = bucket_of(url), url, name
        self.token = os.urandom(8).hex()  # of this run
        self.content: Json = {}  # as it was last read or written
        self.is_held = False
        self._holder: str | None = None
        self._writer: str | None = None
        self._stored: StoredObject | None = None
        self._serial = 0  # an ETag may be a checksum, so no two writes may be the same
        self._written_at = 0.0
        self._writing, self._released = threading.Lock(), threading.Event()

    def read(self) -> None:
        self.content, self._holder, self._writer, self._stored = self._fetch()

    def take(self, dead: str | None, say: Callable[[str], None]) -> None:
        """`dead` is the token of a run that is known to have ended."""
        self.read()
        if self._holder not in (None, dead):
            seen, seconds = self._stored, _SILENT_RENEWALS * RENEW_SECONDS
            say(f"another job was writing {self._name}: waiting {seconds:.0f} s to see that it has stopped")
            deadline = time.monotonic() + seconds
            while self._holder and time.monotonic() < deadline:
                time.sleep(RENEW_SECONDS / 4)
                self.read()
                if self._holder and self._stored != seen:
                    raise self._busy()
        try:
            self._write(self.content, self.token)
        except LeaseLost:
            raise self._busy() from None
        self.is_held = True
        threading.Thread(target=self._keep, name="memfit-lease", daemon=True).start()

    def update(self, **changes: object) -> None:
        """Raises LeaseLost."""
        with self._writing:
            if not self.is_held:
                raise self._lost()
            self._write(self.content | changes, self.token)

    def confirm(self) -> None:
        """Raises LeaseLost, unless no other job can take over for some seconds yet."""
        # By the wall clock, which also counts the time that a machine was suspended.
        if not (self.is_held and 0 <= time.time() - self._written_at < 2 * RENEW_SECONDS):
            self.update()

    def let_lapse(self) -> None:
        self._released.set()

    def release(self) -> None:
        self.let_lapse()
        with self._writing:
            if self.is_held:
                is_empty = not any(self.content.values())
                self._write(self.content, self.token if is_empty else None)
                self.is_held = False
                if is_empty:
                    self._bucket.delete([self._url.key])

    def _keep(self) -> None:
        while not self._released.wait(RENEW_SECONDS) and self.is_held:
            with suppress(MemfitError):  # the job meets the same fault when it next saves
                self.update()

    def _write(self, content: Json, holder: str | None) -> None:
        self._serial, started = self._serial + 1, time.time()
        record = {"version": _VERSION, "holder": holder, "writer": self.token, "serial": self._serial}
        body = json.dumps(record | {"content": content}).encode()
        for _ in range(10):
            try:
                self._stored = self._bucket.swap(self._url.key, body, self._stored)
                self.content, self._written_at = content, started
                return
            except ObjectChanged:
                # A write may have succeeded though its answer was lost, and then the newer version is ours.
                _, _, writer, stored = self._fetch()
                if writer != self.token and stored != self._stored:
                    self.is_held = False
                    raise self._lost() from None
                self._stored = stored
        raise MemfitError(f"cannot write {self._url}: the server refuses every conditional write (If-Match)")

    def _fetch(self) -> tuple[Json, str | None, str | None, StoredObject | None]:
        if (found := self._bucket.get(self._url.key)) is None:
            return {}, None, None, None
        try:
            record = json.loads(found[0])
            if record["version"] > _VERSION:
                raise InputError(f"a later memfit wrote {self._url}: upgrade memfit, or name another output")
            return dict(record["content"]), record["holder"], record["writer"], found[1]
        except (ValueError, LookupError, TypeError):
            return {}, None, None, found[1]

    def _busy(self) -> InputError:
        return InputError(f"another memfit job is writing {self._name}: wait for it, or name another output")

    def _lost(self) -> LeaseLost:
        return LeaseLost(
            f"another memfit job has taken over {self._name}, or its state was deleted, so this one has "
            "stopped: wait for that job, or run the same command again"
        )
