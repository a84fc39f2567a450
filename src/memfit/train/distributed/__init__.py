"""Training as several ranks, on one host or on many.

Each rank scans the whole input, which numbers the rows and the labels as one process would, and keeps every
Nth row. It takes the rows of each batch that it holds, and the gradients are summed. Validation is shared out
in the same way. Cached vectors belong to a share, so another number of ranks embeds again.
"""
