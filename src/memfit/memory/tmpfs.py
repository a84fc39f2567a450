"""Files on a memory-backed file system are memory: a container counts them, and cannot evict them."""

import os
from pathlib import Path

from memfit.errors import InputError
from memfit.memory.limits import is_in_memory


def scratch_folder(preferred: Path | None = None) -> Path:
    """A folder on a disk, for files that last no longer than the job."""
    named = os.environ.get("TMPDIR")
    # /tmp is often held in memory, and /var/tmp is not. `tempfile` would raise under a read-only root.
    for folder in (preferred, named, "/var/tmp", "/tmp", "."):
        if folder and os.access(folder, os.W_OK | os.X_OK) and not is_in_memory(Path(folder)):
            return Path(folder)
    raise InputError(
        "this job needs a scratch file, and every folder for one is read-only or is held in memory (tmpfs), "
        "where the file would exceed the budget: set TMPDIR to a folder on a disk"
    )
