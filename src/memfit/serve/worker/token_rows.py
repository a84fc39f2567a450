"""Runs the rows that come as token ids, or that ask for tokens, their text or their states."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from memfit.errors import InputError
from memfit.job.children import error_as_json
from memfit.models.weights import Floats
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.predict.tasks.prompted import PromptedTask
from memfit.predict.tasks.task import Reading
from memfit.serve.worker.tokens import TokenSpeller, spell_states
from memfit.serve.worker.worker import RequestPart
from memfit.tables.rows import Row
from memfit.tokenize.tokenizer import TokenSequence


class TokenRows:
    """Such rows pass the pipeline by, since it begins with text and ends with a whole result."""

    def __init__(
        self,
        pipeline: Pipeline,
        speller: TokenSpeller,
        send_ahead: Callable[[RequestPart, int, Iterable[bytes]], bytes],
        show_life: Callable[[], None],
    ) -> None:
        self._pipeline, self._task, self._speller = pipeline, pipeline.ways.task, speller
        self._send_ahead, self._show_life = send_ahead, show_life
        self._wave: list[tuple[RequestPart, int, RowResult]] = []

    def run(self, group: list[RequestPart]) -> Iterator[tuple[RequestPart, RowResult]]:
        """The rows in order. A piece with a bad row gets its error instead."""
        self._wave, sequences, tokens = [], list[TokenSequence](), 0
        for piece in group:
            for at, raw in enumerate(piece.rows):
                finished = RowResult(Row("the input", piece.start + at + 1, "row", {}, {}, 0))
                try:
                    sequence = self._begin(piece, at, orjson.loads(raw), finished)
                except InputError as error:
                    piece.error = error_as_json(InputError(f"input {finished.row.line} {error}"))
                    break
                finished.tokens = len(sequence.ids) if sequence else 0
                if sequences and not (sequence and self._has_room(tokens + finished.tokens)):
                    yield from self._finish(sequences)
                    sequences, tokens = [], 0
                if sequence is None:
                    yield piece, finished
                    continue
                sequences.append(sequence)
                self._wave.append((piece, at, finished))
                tokens += finished.tokens
        if sequences:
            yield from self._finish(sequences)

    def take_states(self, place: int, states: Floats) -> None:
        """On the runner's one thread, while this one waits for the wave."""
        piece, at, finished = self._wave[place]
        if not (finished.truncated and "too_long" in piece.options):
            finished.result = self._send_ahead(piece, at, spell_states(states))

    def _begin(
        self, piece: RequestPart, at: int, row: dict[str, Any], finished: RowResult
    ) -> TokenSequence | None:
        """The model's input, or None if the row has its result without the model."""
        options, speller, task = piece.options, self._speller, self._task
        prompt = task.prompt if isinstance(task, PromptedTask) else ""
        if options.get("gives") in ("tokens", "text"):
            if options["gives"] == "tokens":
                chunks = speller.tokens(prompt + row["text"], options["special"])
            else:
                chunks = speller.spell_text(speller.decode(row["ids"], not options["special"]))
            finished.result = self._send_ahead(piece, at, chunks)
            return None
        if "ids" in row:
            if options["ids"] == "own":
                speller.require_own(row["ids"])
            # Some sparse models look a query's tokens up, and make no sequence of it.
            if not prompt and self._read(task.example_text)[0]:
                sequence, finished.truncated = speller.sequence(row["ids"], task.max_length)
                return sequence
            # A prompt is text, so text-embeddings-inference puts it before the text of the ids.
            row["text"] = speller.decode(row["ids"], skip_special=True)
        found, reading = self._read(row["text"])
        finished.truncated = reading.truncated
        if found is None:
            finished.result = b"[]" if "gives" in options else reading.result()
        return found

    def _read(self, text: str) -> tuple[TokenSequence | None, Reading]:
        reading = self._task.begin({"text": text}, self._pipeline.ways.max_items)
        return next((sequence for sequence, _ in reading.sequences()), None), reading

    def _has_room(self, tokens: int) -> bool:
        """For one more row, which brings the wave to so many tokens. The pipeline has the same limits."""
        way = self._pipeline.way
        is_heavy = len(self._wave) * self._task.sequence_bytes >= way.wave_row_bytes
        return tokens <= way.layout.wave_tokens and not is_heavy

    def _finish(self, sequences: list[TokenSequence]) -> Iterator[tuple[RequestPart, RowResult]]:
        outputs = self._pipeline.runner.submit(sequences).result()
        wave, self._wave = self._wave, []
        for (piece, _, finished), output in zip(wave, outputs, strict=True):
            if output is not None:
                finished.result = output
            yield piece, finished
        self._show_life()
