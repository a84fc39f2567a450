"""Readers of Parquet, Arrow IPC, `datasets` folders and Arrow objects; and Arrow to and from cells."""
