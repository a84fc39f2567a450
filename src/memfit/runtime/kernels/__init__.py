"""All of the encoder's arithmetic."""
