"""Any architecture that `transformers` has, on the CPU or on CUDA, planned from a traced footprint."""
