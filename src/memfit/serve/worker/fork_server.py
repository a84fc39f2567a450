"""The process that does the imports once, so that every model shares them. It only forks."""

import os
import signal
import sys
from functools import partial

from memfit.errors import MemfitError, options_as_keys
from memfit.job.children import die_with
from memfit.memory.allocator import settle_process, trim
from memfit.memory.meter import process_bytes
from memfit.serve.server.wire import Channel
from memfit.serve.worker.forking import fork_on_request


def _main() -> None:
    die_with(os.getppid())
    # A terminal or a service manager signals the whole group, and the server has work to finish.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # A thread pool that has run leaves a forked child hanging, and a worker is one core's work.
    os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1", MKL_NUM_THREADS="1")
    settle_process()
    try:
        from memfit.serve.worker.model_process import play
    except MemfitError as error:  # the kernels cannot be loaded
        sys.exit(f"memfit: {error}")

    trim()
    inherited = {field: process_bytes(field) for field in ("VmRSS", "RssAnon", "RssFile")}
    with options_as_keys():
        fork_on_request(Channel(int(sys.argv[1])), partial(play, inherited))


if __name__ == "__main__":
    _main()
