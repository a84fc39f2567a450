"""Object storage: its URLs, its settings, and the one client through which every request goes."""
