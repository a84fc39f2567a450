"""`estimate`: the peak memory of an ordinary `transformers` job, before it runs."""
