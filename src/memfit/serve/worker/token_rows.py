"""Runs the rows that come as token ids, or that ask for tokens, their text or their states."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import orjson

from memfit.errors import InputError
from memfit.job.children import error_as_json
from memfit.models.sentence_modules import own_settings, saved_prompt
from memfit.models.weights import Floats
from memfit.predict.pipeline import Pipeline, RowResult
from memfit.serve.worker.tokens import TokenSpeller, spell_states
from memfit.serve.worker.worker import RequestPart
from memfit.tables.rows import Row
from memfit.tokenize.tokenizer import TokenSequence
from memfit.tokenize.windows import truncate_text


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
        self._prompts = own_settings(pipeline.folder) if "prompt" in self._task.parameters else None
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
                if sequence is None:
                    yield piece, finished
                    continue
                finished.tokens = len(sequence.ids)
                if sequences and tokens + finished.tokens > self._pipeline.way.layout.wave_tokens:
                    yield from self._finish(sequences)
                    sequences, tokens = [], 0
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
        """The model's input, or None if the tokenizer alone has answered."""
        options, speller, task, prompt = piece.options, self._speller, self._task, self._prompt()
        if options.get("gives") == "tokens":
            chunks = speller.tokens(prompt + row["text"], options["special"])
        elif options.get("gives") == "text":
            chunks = speller.spell_text(speller.decode(row["ids"], not options["special"]))
        else:
            if "ids" in row and options["ids"] == "own":
                speller.require_own(row["ids"])
            if "ids" in row and not prompt:
                sequence, finished.truncated = speller.sequence(row["ids"], task.max_length)
                return sequence
            # A prompt is text, so text-embeddings-inference puts it before the text of the ids.
            text = speller.decode(row["ids"], skip_special=True) if "ids" in row else row["text"]
            sequence, finished.truncated = truncate_text(task.tokenizer, text, task.max_length, prompt)
            if not len(sequence.ids):
                raise InputError("has no tokens: leave it out")
            return sequence
        finished.result = self._send_ahead(piece, at, chunks)
        return None

    def _prompt(self) -> str:
        options = self._task.options
        if self._prompts is None:
            return ""
        return saved_prompt(self._prompts, options.prompt_name) if options.prompt is None else options.prompt

    def _finish(self, sequences: list[TokenSequence]) -> Iterator[tuple[RequestPart, RowResult]]:
        outputs = self._pipeline.runner.submit(sequences).result()
        wave, self._wave = self._wave, []
        for (piece, _, finished), output in zip(wave, outputs, strict=True):
            if output is not None:
                finished.result = output
            yield piece, finished
        self._show_life()
