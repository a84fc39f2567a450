"""The HTTP side: one file for each protocol, over one way to take a request."""
