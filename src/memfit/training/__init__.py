"""Training a tagger in memory that does not follow the size of the data."""
