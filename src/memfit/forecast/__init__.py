"""`forecast`: the next steps of every series in a table."""
