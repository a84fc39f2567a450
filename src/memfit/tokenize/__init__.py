"""From text to tokens: tokenizers, truncation, windows and tag schemes."""
