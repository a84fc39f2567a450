"""Footprints of torch models, from running them on fake tensors."""
