"""The tagger over frozen word vectors: characters, a BiLSTM and a CRF, in numpy, forwards and backwards."""
