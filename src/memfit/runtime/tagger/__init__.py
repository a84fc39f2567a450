"""The tagger over frozen word vectors: characters, a BiLSTM and a CRF, forwards and backwards.

The recurrence is a kernel, and the rest is numpy. Its gradients are written out, so that one
implementation trains and predicts without torch's 218 MiB. The tests hold them to torch's.
"""
