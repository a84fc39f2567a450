"""The kernel's count of this process's resident memory."""

import resource
import sys
from contextlib import suppress


def process_bytes(field: str = "VmRSS") -> int:
    """A row of /proc/self/status: VmRSS is resident now, VmHWM its peak, RssAnon its private part."""
    try:
        with open("/proc/self/status", "rb") as status:
            return next(int(line.split()[1]) * 1024 for line in status if line.startswith(field.encode()))
    except (OSError, StopIteration):
        return _peak_elsewhere()


def shared_out_bytes(pid: int) -> int:
    """A process's resident memory, with each page divided among those that map it; 0 if it has gone."""
    return _rollup_bytes(pid, b"Pss:")


def private_bytes() -> int:
    """What a forked process has added to its parent."""
    return _rollup_bytes("self", b"Private_Dirty:")


def _rollup_bytes(pid: int | str, field: bytes) -> int:
    for name in ("smaps_rollup", "smaps"):  # sandboxed kernels have only the second
        with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as rows:
            return sum(int(line.split()[1]) * 1024 for line in rows if line.startswith(field))
    return 0


def _peak_elsewhere() -> int:
    """Without /proc there is only the peak so far, which stands in for every figure."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Meter:
    """Measures what a budget covers: a command's whole process, or what a call from Python adds.

    Make it once the job's imports are done. A forked process does not count its `inherited_bytes`.
    """

    def __init__(self, *, whole_process: bool, inherited_bytes: int = 0) -> None:
        self.whole_process = whole_process
        resident = process_bytes()
        self._uncounted_bytes = min(inherited_bytes, resident) if whole_process else resident
        # The kernel's peak tells nothing about a call until it passes the caller's earlier one.
        self._earlier_peak_bytes = 0 if whole_process else process_bytes("VmHWM")
        self._seen_bytes = 0
        self.baseline_bytes = resident - self._uncounted_bytes

    def used_bytes(self) -> int:
        used = max(0, process_bytes() - self._uncounted_bytes)
        self._seen_bytes = max(self._seen_bytes, used)
        return used

    def peak_bytes(self, tree_peak_bytes: int = 0) -> int:
        """`tree_peak_bytes` is the most that this process and its children took together, if it had any."""
        self.used_bytes()
        own = process_bytes("VmHWM")
        peak = max(own if own > self._earlier_peak_bytes else 0, tree_peak_bytes)
        return max(self._seen_bytes, peak - self._uncounted_bytes)
