"""Finding a model, and reading its settings and weights. No code that comes with a model is run."""
