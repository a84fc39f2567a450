"""The backend of a tagger that was trained on word vectors: a token is a row's number, and is looked up."""

from functools import partial
from typing import Any

import numpy as np

from memfit.job.thread_pool import Pending, ThreadPool
from memfit.memory.footprint import Parts
from memfit.models.model import Model
from memfit.models.vectors import WINDOW_WORDS, Lexicon
from memfit.runtime.backend import Head, TextWave
from memfit.runtime.runner import Layout, Runner
from memfit.runtime.tiles import Group, Tile
from memfit.tokenize.tokenizer import TokenSequence


class VectorsBackend:
    tile_tokens, device_plan = WINDOW_WORDS, None

    def __init__(self, model: Model) -> None:
        self._model = model

    def layouts(self, threads: int) -> list[Layout]:
        return [Layout(False, 1, 4 * WINDOW_WORDS)]

    def speed(self, layout: Layout) -> float:
        return 1.0

    def held(self, layout: Layout) -> Parts:
        return {"weights": 0}

    def loading_bytes(self, layout: Layout) -> int:
        return 0

    def running(self, layout: Layout, head: Head) -> Parts:
        return {
            "token states": 6 * WINDOW_WORDS * self._model.spec.hidden + head.reducing_bytes(WINDOW_WORDS)
        }

    def describe(self, layout: Layout) -> dict[str, Any]:
        return layout.describe() | {"weights": "looked up on disk"}

    def flops(self, length: int) -> int:
        return 0

    def open(self, head: Head, layout: Layout) -> Runner[TokenSequence]:
        weights = self._model.open_weights()
        try:
            head.load_head(weights)
            return _LookUp(Lexicon(weights, self._model.spec), self._model.spec.hidden, head, layout)
        except BaseException:
            weights.close()
            raise


class _LookUp(Runner[TokenSequence]):
    def __init__(self, lexicon: Lexicon, width: int, head: Head, layout: Layout) -> None:
        super().__init__(layout)
        self._lexicon, self._width, self._head, self._thread_pool = lexicon, width, head, ThreadPool(1)

    def _start(self, wave: TextWave) -> Pending:
        return self._thread_pool.submit([partial(self._run, wave)])

    def _rest(self, layout: Layout) -> None:
        self._thread_pool.dismiss()

    def _unload(self) -> None:
        self._lexicon.close()

    def _run(self, wave: TextWave) -> None:
        for number, sequence in enumerate(wave.sequences):
            wave.check()
            vectors = np.empty((len(sequence.ids), self._width), np.float32)
            self._lexicon.read(sequence.ids, vectors)
            wave.finish([number], self._head.reduce(Tile((Group(0, len(vectors), (number,)),)), vectors))
