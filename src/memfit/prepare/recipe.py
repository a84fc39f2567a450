"""What every task of `prepare` is: rows to texts, and their tokens to columns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from memfit.errors import InputError
from memfit.prepare.chunks import Chunk, Part, size_of
from memfit.prepare.frames import Framed, Stretches, frame
from memfit.prepare.options import RecipeOptions
from memfit.prepare.tokenizing import BulkTokenizer
from memfit.tables.cost import weigh
from memfit.tables.rows import HELD_FACTOR, BadRow, InputColumn, Row
from memfit.tokenize.runs import Ints, Runs
from memfit.tokenize.tokenizer_files import TokenizerFiles
from memfit.tokenize.tokenizer_folder import UNLIMITED_TOKENS, TokenizerFolder

# Some prepared rows: their columns, and the input row that each is from, unless the recipe mixes rows.
Made = tuple[dict[str, Any], Ints]
Rows = Iterable[Row | BadRow]

_STORED_BYTES = {"list<int8>": 1, "list<int32>": 4, "list<pair>": 8}  # for each token
_ROW_BYTES, _SPECIALS = 128, 4  # a row's offsets, numbers and special tokens


class Recipe(ABC):
    """Making one reads only settings, so that it can be planned before `load`."""

    name: ClassVar[str]
    flags: ClassVar[tuple[str, ...]] = ("text_column",)  # its options, besides max_length and seed
    texts: ClassVar[int] = 1  # in a prepared row
    counts: ClassVar[tuple[str, ...]] = ("empty",)  # besides those of every job
    more_columns: ClassVar[dict[str, str]] = {}  # with their types, as `output.py` names them
    needs_offsets: ClassVar[bool] = False
    has_repeats: ClassVar[bool] = False
    mixes_rows: ClassVar[bool] = False
    # What making rows takes at the most, for each token of a chunk.
    token_bytes: ClassVar[int] = 48

    needs_scan = False
    short_characters = -1  # see `chunks`
    plain_text_files: Container[str] = ()
    stride: int | None = None
    tokenizer: BulkTokenizer

    def __init__(self, folder: TokenizerFolder, options: RecipeOptions) -> None:
        self.folder, self.options, self.files = folder, options, TokenizerFiles(folder)
        self.max_length = self.files.max_length if options.max_length is None else options.max_length
        if self.max_length >= UNLIMITED_TOKENS:
            problem = f"{folder.name} states no length" if options.max_length is None else "that is too long"
            raise InputError(f"{problem}: set the most tokens per row, as in --max-length 512")
        self.notes: list[str] = []  # for the user
        if self.max_length > self.files.max_length:
            self.notes.append(
                f"--max-length {self.max_length} is more than the {self.files.max_length:,} tokens "
                f"that {folder.name} takes"
            )
        self.tally: Counter[str] = Counter()
        self.labels: list[str] | None = None
        self.carried: list[int] = []  # tokens of finished rows that are in no prepared row yet

    @property
    def wanted(self) -> tuple[tuple[InputColumn, ...], ...]:
        return ((self._column("text"),),)

    @property
    def columns(self) -> dict[str, str]:
        types = {"token_type_ids": "list<int8>"} if self.files.gives_token_types else {}
        return {"input_ids": "list<int32>", **types, "attention_mask": "list<int8>", **self.more_columns}

    def scan(self, rows: Rows | None, output: Path, skip_bad_rows: bool) -> None:  # noqa: B027
        """Learn what must be known of the whole input, if `needs_scan`. None stands for a stream."""

    def finish(self, output: Path) -> None:  # noqa: B027
        """Refuse what only all the rows together show to be wrong, before the folder appears."""

    def most_bytes(self, row: Row) -> int:
        """What a row's prepared rows may take, judged with no tokenizer: a token has at least a byte."""
        texts = [value if isinstance(value, list) else [value] for value in row.fields.values()]
        tokens = sum(
            size_of(text) + 1 for some in texts[: self.texts] for text in some if isinstance(text, str)
        )
        lists = [kind for kind in self.columns.values() if kind.startswith("list")]
        stored_bytes = sum(_STORED_BYTES[kind] for kind in lists)
        rows, tokens = self._most_rows(tokens)
        return stored_bytes * tokens + rows * (_ROW_BYTES + sum(map(weigh, row.cells.values())))

    def _most_rows(self, tokens: int) -> tuple[int, int]:
        """How many prepared rows so many tokens may give, and how many tokens those have."""
        return 1 + tokens // self.max_length, tokens

    def _most_windows(self, tokens: int, step: int) -> tuple[int, int]:
        if tokens + _SPECIALS <= self.max_length:
            return 1, tokens
        rows = 1 + tokens // max(1, step - _SPECIALS)
        return rows, rows * self.max_length

    def checked(self, rows: Rows) -> Rows:
        """With those that the recipe cannot use turned into bad rows."""
        return rows

    def load(self, tokenizer: BulkTokenizer) -> None:
        self.tokenizer, self._template = tokenizer, tokenizer.plain.template
        specials = (self._template.single_specials, self._template.pair_specials)[self.texts - 1]
        self._room = self.max_length - specials
        if self._room < self.texts:
            raise InputError(
                f"--max-length {self.max_length} leaves no room for text beside the special tokens: give "
                f"{specials + self.texts} or more"
            )

    def special_id(self, role: str) -> int | None:
        token = self.files.special(role)
        found: int | None = token and self.tokenizer.plain.library.token_to_id(token.content)
        return found

    @abstractmethod
    def parts(self, row: Row) -> Iterable[Part]:
        """At least one. Rows are split well before their chunk is made, so this counts nothing."""

    @abstractmethod
    def make(self, chunk: Chunk, tokens: Runs) -> Iterator[Made]:
        """`tokens` has a run for each of the chunk's pieces."""

    def _column(self, role: str) -> InputColumn:
        return InputColumn(role, getattr(self.options, f"{role}_column") or role, f"--{role}-column")

    def _overlap(self, default: int, spare: int) -> int:
        """`spare` is what a window needs besides the overlap."""
        stride, most = default if self.options.stride is None else self.options.stride, self._room - spare
        if self.options.stride is not None and stride > most:
            raise InputError(
                f"--stride {stride} is the overlap of windows of {self.max_length} tokens: "
                f"give from 0 to {most}"
            )
        self.stride = max(0, min(stride, most))
        return self.stride

    def _frame(self, tokens: Runs, *texts: Stretches, blank: tuple[int, int] = (0, 0)) -> Framed:
        return frame(self._template, tokens, texts, self.files.gives_token_types, blank)

    def _row_costs(self, chunk: Chunk, numbers: Sequence[int] | Ints) -> Any:
        """In tokens: what each prepared row of these input rows takes, besides its own."""
        kept = [chunk.kept[number].held_bytes // HELD_FACTOR // 4 for number in numbers] if chunk.kept else 0
        return np.full(len(numbers), 16) + kept
