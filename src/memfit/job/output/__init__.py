"""An output that is absent or whole, and that a stopped job goes on with."""
