"""The child process that starts the workers for a call from Python."""

from memfit.memory.allocator import settle_process

if __name__ == "__main__":
    settle_process()
    from memfit.jobs.train import run_rank
    from memfit.jobs.training.workers import serve_caller

    serve_caller(run_rank)
