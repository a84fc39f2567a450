"""Runs any `transformers` model with its large weights left in files, forwards and backwards.

Nothing here knows a layer or an architecture: a weight is read when an operator asks for it.
"""
