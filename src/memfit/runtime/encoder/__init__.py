"""Schedules BERT-class encoders straight from their safetensors. The arithmetic is in `runtime.kernels`.

The calling thread tokenizes a wave of sequences while the workers run the wave before. A wave is sorted by
length and packed, without padding, into tiles. Where only one token of a text is used, the last layer
finishes only that one.

The whole model is written as a program: a list of steps over buffers that the plan has sized. Threads take a
step's units in order from a shared counter, so one mechanism serves a tile per thread, a single query on many
threads, streamed weights and long texts.
"""
