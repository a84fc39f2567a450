"""Readers and writers of users' files: streaming, bounded in memory, atomic and resumable."""
