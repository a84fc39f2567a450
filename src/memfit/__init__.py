"""Say how much memory you have; memfit says what fits, then runs the transformer job inside it."""
