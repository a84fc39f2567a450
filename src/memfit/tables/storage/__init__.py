"""Which files a name stands for: patterns, folders of parts, and the logs and splits that lie among them."""
