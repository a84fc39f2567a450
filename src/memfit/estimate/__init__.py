"""`estimate`: the peak memory of an ordinary `transformers` job, before it runs.

A child process imports what the job would, runs it on a tiny model, and reads its own size. It then builds
the real model from its config and its checkpoint's headers, with fake tensors, and records every block that
one step takes and frees. That record is replayed through a model of glibc's heap, or of torch's CUDA
allocator. Weights count only as far as they are read. The safe limit assumes the worst wherever the best
guess takes a sample.
"""
