"""`--method frozen`: a small tagger over word vectors that stay on disk."""
