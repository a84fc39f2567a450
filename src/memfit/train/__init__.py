"""`train` and `evaluate`: taggers, in memory that does not follow the size of the data."""
