"""The named entities in each text, however long it is."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np

from memfit.errors import InputError, spelled
from memfit.models.model import Model
from memfit.models.weights import Floats
from memfit.predict.options import TaskOptions
from memfit.predict.tasks.task import Reading, ResultTooLarge, Task, softmax, trim_span
from memfit.predict.tasks.word_breaks import is_punctuation, without_punctuation, word_runs
from memfit.predict.traits import HubDialect, ResultTraits
from memfit.runtime.kernels import inner_row_bytes
from memfit.runtime.tiles import Tile
from memfit.tables.rows import InputColumn, ResultColumn
from memfit.tokenize.tags import Tag, continues, has_newer_spelling, parse_tags
from memfit.tokenize.tokenizer import END, FIRST, ID, START, Tokens, TokenSequence
from memfit.tokenize.windows import Window, windows

_OUTSIDE = Tag(None)
_FIELDS = (("label", str), ("text", str), ("start", int), ("end", int), ("score", float))
ENTITIES = ResultColumn("entities", "records", fields=_FIELDS)
# Tokenizers that are known to, by their names. A job's identity is made before any is loaded.
_SPLIT_AT_MARKS = ("bert", "distilbert", "electra", "gpt2", "mpnet", "roberta")


def text_or_words(options: TaskOptions) -> tuple[tuple[InputColumn, ...], ...]:
    """What a tagger reads."""
    column = options.text_column
    if options.word_column is not None:
        if column is not None:
            raise InputError(
                f"{spelled('text_column')} and {spelled('word_column')} both name what is tagged: give one"
            )
        return ((InputColumn("tokens", options.word_column, spelled("word_column"), words=True),),)
    text = InputColumn("text", "text" if column is None else column, spelled("text_column"))
    words = InputColumn("tokens", "tokens", text.flag, words=True)
    return ((text,), (words,)) if column is None else ((words if column == words.column else text,),)


class Ner(Task):
    name = "ner"
    head = "ner"
    flags = ("text_column", "word_column")
    parameters = ("stride",)
    hub = HubDialect(
        keys={"label": "entity_group", "text": "word"},
        choices={"aggregation_strategy": ("first", "simple")},
        raw_choice="simple",
    )
    column = ENTITIES
    sequence_bytes = 1536
    token_bytes = 56  # a row of the token table, a tag and its score, and perhaps an entity
    item_bytes = 22

    def __init__(self, model: Model, options: TaskOptions) -> None:
        super().__init__(model, options)
        self.tags, self.overlap = parse_tags(model.labels()), self._overlap()
        self.dense_specs = model.spec.head_layers(self.name, len(self.tags))
        self.wanted = text_or_words(options)
        if has_newer_spelling(model.labels()):
            model.rules.add("more tag spellings")
        family = model.config.get("model_type", "")
        named = self.tokenizer_files.config.get(
            "tokenizer_class", model.config.get("tokenizer_class", family)
        )
        if family != "modernbert" and not named.lower().startswith(_SPLIT_AT_MARKS):
            model.rules.add("punctuation is a word")

    def result_traits(self) -> ResultTraits:
        return ResultTraits(tuple(self.model.labels()), records=0)

    def load_tokenizer(self) -> None:
        super().load_tokenizer()
        spaced, marked = (
            sum(int(tokens[:, FIRST].sum()) for tokens in self.tokenizer.pieces(probe))
            for probe in ("a b", "(a),b")
        )
        # XLM-R's words end only at spaces, Qwen's begin with the mark before them, and Llama has none.
        self._splits_at_spaces, self.splits_at_marks = spaced >= 2, marked >= 4
        # `train` sets this key: the model saw only words that were tokenized one by one.
        self.reads_words = self.model.config.get("split_into_words", False) and not self.splits_at_marks

    def tokens(self, source: str | list[str]) -> Iterator[Tokens]:
        if not isinstance(source, str):
            return self.tokenizer.word_pieces(source)
        return (
            self._word_by_word(source) if self.reads_words and not self.raw else self.tokenizer.pieces(source)
        )

    def _word_by_word(self, text: str) -> Iterator[Tokens]:
        """In running text, a word after a bracket gets other tokens than those that training tagged."""
        for words, spans in word_runs(text):
            table = np.array(spans, np.int32)
            for tokens in self.tokenizer.word_pieces(words):
                tokens[:, START : END + 1] = table[tokens[:, START]]
                yield tokens

    def breaks_at(self, text: str, at: int) -> bool:
        """Whether a word begins between two tokens that the tokenizer has in one."""
        before, after = text[at - 1], text[at]
        if before.isspace() and not after.isspace():
            # A lone space is the first token of the word after it, and has that word's tag.
            return before != " " and not self._splits_at_spaces
        return after.isspace() or is_punctuation(before) or is_punctuation(after)

    def reducing_bytes(self, tile_tokens: int) -> int:
        return tile_tokens * (4 * (len(self.tags) + 8) + inner_row_bytes(self.dense_specs))

    def begin(self, fields: Mapping[str, Any], max_items: int) -> Reading:
        return _Tagging(self, fields["text"] if "text" in fields else fields["tokens"], max_items)

    def reduce(self, tile: Tile, states: Floats) -> Sequence[Any]:
        shares = softmax(self._logits(states))
        tags, scores = tile.views(shares.argmax(axis=1)), tile.views(shares.max(axis=1))
        return [
            pair
            for group in zip(tags, scores, strict=True)
            for pair in zip(group[0].T, group[1].T, strict=True)
        ]


class Entities(Sequence[dict[str, Any]]):
    """A row's entities, kept as numbers and made into records on demand: a long text has very many."""

    def __init__(self, source: str | list[str]) -> None:
        self._source = source
        self.labels: list[str] = []
        self.starts, self.ends, self.scores = array("i"), array("i"), array("f")

    def __len__(self) -> int:
        return len(self.labels)

    @overload
    def __getitem__(self, place: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, place: slice) -> list[dict[str, Any]]: ...
    def __getitem__(self, place: int | slice) -> dict[str, Any] | list[dict[str, Any]]:
        if isinstance(place, slice):
            return [self[at] for at in range(len(self))[place]]
        start, end = self.starts[place], self.ends[place]
        covered = self._source[start:end]
        text = covered if isinstance(covered, str) else " ".join(covered)
        return {
            "label": self.labels[place],
            "text": text,
            "start": start,
            "end": end,
            "score": self.scores[place],
        }


class Joiner:
    """Joins tagged words into entities. An entity's score is the mean of its words'."""

    def __init__(self, source: str | list[str], max_items: int) -> None:
        self._entities, self._max_items = Entities(source), max_items
        self._previous = _OUTSIDE
        self._score_sum, self._words = 0.0, 0  # of the latest entity

    def add(self, tag: Tag, score: float, start: int, end: int) -> None:
        entities = self._entities
        if continues(self._previous, tag):
            self._score_sum, self._words = self._score_sum + score, self._words + 1
            entities.ends[-1], entities.scores[-1] = end, self._score_sum / self._words
        elif tag.label is not None and len(entities) <= self._max_items:
            self._score_sum, self._words = score, 1
            entities.labels.append(tag.label)
            entities.starts.append(start)
            entities.ends.append(end)
            entities.scores.append(score)
        self._previous = tag

    def result(self) -> Entities:
        if len(self._entities) > self._max_items:
            raise ResultTooLarge(f"the text has more than {self._max_items:,} entities")
        return self._entities


class _Tagging:
    """Joins tokens into words, as the windows come back."""

    truncated = False

    def __init__(self, task: Ner, source: str | list[str], max_items: int) -> None:
        self._task, self._source, self._joiner = task, source, Joiner(source, max_items)
        self._word: list[Any] = []  # the tag, score, start and end of the word that is not complete yet
        self._resplits = isinstance(source, str) and (
            task.raw or not (task.splits_at_marks or task.reads_words)
        )

    def sequences(self) -> Iterator[tuple[TokenSequence, Any]]:
        task, template = self._task, self._task.tokenizer.template
        room = task.max_length - template.single_specials
        for window in windows(task.tokens(self._source), room, task.overlap):
            yield template.single(window.tokens[:, ID]), window

    def absorb(self, note: Window, output: Any) -> None:
        skipped = self._task.tokenizer.template.before_single
        tags, scores = (values[skipped:][note.central].tolist() for values in output)
        spans = note.tokens[note.central, START:].tolist()
        for (start, end, first), tag, score in zip(spans, tags, scores, strict=True):
            if first or not self._word or (self._resplits and self._begins_word(start, end)):
                self._end_word()
                self._word = [self._task.tags[tag], score, start, end]
            else:
                self._word[3] = end

    def _begins_word(self, start: int, end: int) -> bool:
        assert isinstance(self._source, str)
        is_after = 0 < self._word[3] <= start < end  # the tokens of one character's bytes overlap
        return self._task.raw or (is_after and self._task.breaks_at(self._source, start))

    def _end_word(self) -> None:
        if not self._word:
            return
        (tag, score, start, end), self._word = self._word, []
        if isinstance(self._source, str):
            start, end = trim_span(self._source, start, end)
            if start == end:  # a byte-level tokenizer makes a word of spare white space
                return
            if self._resplits and not self._task.raw:
                start, end = without_punctuation(self._source, start, end)
        self._joiner.add(tag, score, start, end)

    def result(self) -> Entities:
        self._end_word()
        return self._joiner.result()
