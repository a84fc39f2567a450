"""Training as several ranks, on one host or on many."""
