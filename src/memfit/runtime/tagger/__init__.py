"""The tagger over frozen word vectors: characters, a BiLSTM and a CRF, in numpy, forwards and backwards.

Its gradients are written out, so that one implementation trains and predicts without torch's 218 MiB. The
tests hold them to torch's.
"""
