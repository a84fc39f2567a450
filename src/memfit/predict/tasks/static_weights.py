"""Sparse vectors with no model: each of a text's tokens has a fixed weight, as in a SparseStaticEmbedding."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from memfit.errors import InputError
from memfit.models.model import Model
from memfit.models.weights import Weights
from memfit.predict.tasks.splade_head import SparseVector, sparse_vector
from memfit.tokenize.tokenizer import TextTokenizer, TokenSequence
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.tokenizer_folder import UNLIMITED_TOKENS, TokenizerFolder


class _ModuleTokenizer(TokenizerFolder):
    """In a subfolder of a model that has been found already."""

    def __init__(self, model: Model, subfolder: str) -> None:
        self.folder, self.name, self.config = model.folder, f"{model.name}/{subfolder}", model.config
        self.find = partial(model.folder.find, subfolder=subfolder)
        self.settings = partial(model.folder.settings, subfolder=subfolder)
        self.usual_class, self.max_tokens = "", UNLIMITED_TOKENS


@dataclass(slots=True)
class _LookedUp:
    vector: SparseVector
    truncated: bool

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        return iter(())

    def absorb(self, note: Any, output: Any) -> None:
        raise AssertionError("it has no sequence")

    def result(self) -> SparseVector:
        return self.vector


class StaticWeights:
    def __init__(self, model: Model, subfolder: str) -> None:
        self._model, self.weight_files = model, model.folder.weight_files(subfolder)
        self.tokenizer_files = TokenizerFiles(_ModuleTokenizer(model, subfolder))

    def load_tokenizer(self) -> None:
        self._tokenizer = TextTokenizer(self.tokenizer_files, self._model.spec.vocabulary)

    def load_weights(self) -> None:
        with closing(Weights(self._model.folder.fetch_weights(self.weight_files))) as weights:
            # It follows the tokenizer's vocabulary, which the model's may have been padded beyond.
            stored = weights.stored("weight")
            size = min(stored.shape[0] if stored and stored.shape else 1, self._model.spec.vocabulary)
            self._weights = weights.read("weight", (size,))

    def read(self, text: str, prompt: str, max_length: int | None, top_k: int | None) -> _LookedUp:
        limit = min(self.tokenizer_files.max_length, max_length or UNLIMITED_TOKENS)
        ids = self._tokenizer.leading_ids(text, limit + 1, prompt)
        tokens = np.array(sorted(set(self._tokenizer.cut(ids, limit))), np.int32)
        if len(tokens) and tokens[-1] >= len(self._weights):
            raise InputError(
                f"{self._model.name}: {self.weight_files[0]} has no weight for token {tokens[-1]}"
            )
        tokens = tokens[self._weights[tokens] != 0]
        return _LookedUp(sparse_vector(tokens, self._weights[tokens], top_k), len(ids) > limit)
