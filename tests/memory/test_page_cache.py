"""Files leave the page cache behind the place where they are read or written."""

import ctypes
import mmap
import os
import threading
import time

import pytest

from memfit.memory.limits import is_in_memory
from memfit.memory.page_cache import drop_spent_pages, dropping_spent_pages
from memfit.memory.sizes import MIB


def cached_mib(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        marks = ctypes.create_string_buffer(len(mapped) // mmap.PAGESIZE)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), marks) == 0
        return sum(mark & 1 for mark in marks.raw) * mmap.PAGESIZE / MIB


@pytest.fixture
def on_disk(tmp_path):
    if is_in_memory(tmp_path):
        pytest.skip("the temporary folder is on tmpfs, which has no page cache to drop")

    def make(name, size_mib):
        with open(tmp_path / name, "wb") as file:
            file.write(os.urandom(size_mib * MIB))
            os.fsync(file.fileno())
        return tmp_path / name

    return make


def test_only_what_a_large_file_has_passed_is_dropped(on_disk):
    paths = on_disk("input", 16), on_disk("weights", 16), on_disk("small", 2)
    with open(paths[0], "rb", 0) as rows, open(paths[1], "rb", 0) as weights, open(paths[2], "rb") as small:
        rows.read(12 * MIB), os.pread(weights.fileno(), 16 * MIB, 0), small.read()
        drop_spent_pages(4 * MIB)
        assert rows.tell() == 12 * MIB
    assert [cached_mib(path) for path in paths] == [4, 16, 2]


def test_in_a_container_what_is_written_goes_to_disk_and_leaves(on_disk, monkeypatch):
    monkeypatch.setattr("memfit.memory.page_cache.container_bytes", lambda: 64 * MIB)
    path, data = on_disk("output", 0), os.urandom(16 * MIB)
    with dropping_spent_pages(), open(path, "ab", 0) as file:
        file.write(data)
        deadline = time.monotonic() + 60
        while cached_mib(path) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert cached_mib(path) == 0
    assert path.read_bytes() == data


def test_with_no_limit_there_is_no_thread(monkeypatch):
    monkeypatch.setattr("memfit.memory.page_cache.container_bytes", lambda: None)
    before = set(threading.enumerate())
    with dropping_spent_pages():
        assert set(threading.enumerate()) <= before
