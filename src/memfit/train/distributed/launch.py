"""The child process that starts the workers for a call from Python."""

from memfit.memory.allocator import settle_process

if __name__ == "__main__":
    settle_process()
    from memfit.train.distributed.workers import serve_caller
    from memfit.train.job import run_rank

    serve_caller(run_rank)
