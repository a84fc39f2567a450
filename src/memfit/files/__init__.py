"""Readers and writers of users' files: streaming, bounded in memory, atomic and resumable."""

from memfit.files.fields import python_rows

__all__ = ["python_rows"]
