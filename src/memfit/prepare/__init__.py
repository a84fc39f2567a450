"""`prepare`: from rows of text to rows of training data, by one recipe for each task."""
