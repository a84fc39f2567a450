"""Object storage: its URLs, its settings, and the one client through which every request goes.

The client is obstore, which adds 15 MiB at the peak of an upload, where `pyarrow.fs` adds 113.
"""
