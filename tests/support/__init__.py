"""Models, texts and independent answers that the tests and the benchmarks share."""
