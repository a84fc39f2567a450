"""Schedules BERT-class encoders straight from their safetensors. The arithmetic is in `runtime.kernels`."""
