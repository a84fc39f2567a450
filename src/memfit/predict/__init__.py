"""`predict` and `load`: a model's result for every row."""
