"""Ways to run a model. Each states what it costs in memory, and runs batches of tokens."""
