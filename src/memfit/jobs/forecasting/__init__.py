"""The parts of `forecast`: its options, its footprint, its rows and its figure."""
