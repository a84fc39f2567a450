"""CoNLL: a word a line, and a blank line after each sentence. A sentence is a row."""

import re
from collections.abc import Iterator
from sys import getsizeof
from typing import Any, Final

from memfit.files.cost import ROW_BYTES, VALUE_BYTES, Limits, excerpt, release, tidy, weigh
from memfit.files.encoding import NOT_UTF8
from memfit.files.kinds import kind_of
from memfit.files.readers.conll_layout import DOCUMENT_START, TAG, choose_columns, chosen_columns, find_layout
from memfit.files.readers.lines import TooLong, whole_lines
from memfit.files.readers.text_input import Sample, TextInput, TextTable
from memfit.files.rows import LARGE_ROW_AHEAD, BadRow, LargeRowAhead, ReadOptions, Row
from memfit.files.table import Item

_WORDS: Final = kind_of([""])
_EXCERPT_BYTES: Final = 16 << 10
_COMMENT: Final = re.compile(rb"#+(?:\Z|[^\t]*[ =])")
_NOT_A_WORD: Final = re.compile(rb"\d+[-.]\d+\Z")  # CoNLL-U's ranges and empty nodes


class _Sentence:
    def __init__(self) -> None:
        self.line = 0
        self.words: list[str] = []
        self.tags: list[str] = []
        self.distinct_tags: dict[str, str] = {}
        self.size_bytes = 0
        self.cost_bytes = 3 * ROW_BYTES
        self.raw = bytearray()  # its start
        self.fault: tuple[int, str] | None = None
        self.reported = False
        self.announced = False


class ConllTable(TextTable):
    def __init__(self, text: TextInput, sample: Sample, options: ReadOptions) -> None:
        super().__init__(text, sample, options)
        chosen = chosen_columns(options.wanted) if sample.data.strip() else {}
        self._layout = choose_columns(find_layout(sample), chosen, self.name)
        self._names = [chosen[role].column if role in chosen else role for role in ("tokens", "tags")]
        self.columns = dict.fromkeys(self._names[: 1 if self._layout.tag is None else 2], _WORDS)
        if sample.complete and not sample.data.strip():
            self.columns = {}
        if self._layout.heading_line:
            text.note(f"{self.name}: line {self._layout.heading_line} names the columns and was skipped")

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        limits = Limits(self.options.max_row_bytes, large_row_bytes)
        ordinary_cost, max_cost = limits.ordinary_held_bytes, limits.max_held_bytes
        lines = whole_lines(
            self.text.chunks(), self.line_ends, limits.ordinary_bytes(1), limits.max_row_bytes
        )
        sentence = _Sentence()
        number = 0
        for line in lines:
            if isinstance(line, LargeRowAhead):
                yield line
                continue
            number += 1
            if isinstance(line, TooLong):
                sentence.raw += line.start.encode()[: max(0, _EXCERPT_BYTES - len(sentence.raw))]
                too_much = limits.too_long
            elif not line or line.isspace() or line.startswith(DOCUMENT_START):
                if not sentence.reported and (sentence.words or sentence.fault):
                    yield self._finish(sentence)
                sentence = _Sentence()
                continue
            elif sentence.reported or number == self._layout.heading_line:
                continue
            elif sentence.size_bytes + len(line) > limits.max_row_bytes:
                too_much = limits.too_long
            else:
                size_bytes = len(line)
                self._add(sentence, number, line)
                tidy(size_bytes)
                if sentence.cost_bytes > ordinary_cost and not sentence.announced:
                    sentence.announced = True
                    yield LARGE_ROW_AHEAD
                if sentence.cost_bytes <= max_cost:
                    continue
                too_much = "the sentence has more words than the row limit allows: raise --max-row-bytes"
            if not sentence.reported:
                reason = f"{too_much}, or put a blank line after each sentence"
                bad = BadRow(self.name, sentence.line or number, "line", reason, excerpt(sentence.raw))
                sentence = _Sentence()
                sentence.reported = True
                yield bad
        if not sentence.reported and (sentence.words or sentence.fault):
            yield self._finish(sentence)

    def _add(self, sentence: _Sentence, number: int, line: bytes | bytearray) -> None:
        layout = self._layout
        cells = line.split(layout.separator, layout.width)
        if len(cells) > layout.width and not cells[-1].strip():
            cells.pop()
        if line[0] == 35 and self._is_comment(line, cells):
            return
        sentence.line = sentence.line or number
        sentence.size_bytes += len(line) + 1
        if len(sentence.raw) < _EXCERPT_BYTES:
            sentence.raw += line[:_EXCERPT_BYTES]
            sentence.raw.append(10)
        if sentence.fault:
            return
        if len(cells) != layout.width or (layout.tag is not None and not cells[layout.tag].strip()):
            count = "more" if len(cells) > layout.width else "fewer"
            reason = f"it has {count} columns than the {layout.width} of the lines around it: repair it"
            sentence.fault = number, reason
            return
        if layout.numbered and not cells[0].isdigit() and _NOT_A_WORD.match(cells[0]):
            return
        release(line)
        try:
            word = cells[layout.word].decode()
            word = word.strip(" ") or word
            if layout.tag is not None:
                tag = cells[layout.tag].strip().decode()
                if tag not in sentence.distinct_tags:
                    sentence.cost_bytes += VALUE_BYTES + tag.__sizeof__()
                sentence.tags.append(sentence.distinct_tags.setdefault(tag, tag))
        except UnicodeDecodeError:
            sentence.fault = number, NOT_UTF8
            return
        sentence.words.append(word)
        sentence.cost_bytes += word.__sizeof__() + 36  # two list slots, and the allocator's rounding

    def _is_comment(self, line: bytes | bytearray, cells: list[Any]) -> bool:
        """`# O` and `#tbt B-event` are words; `# text = ...` is a comment."""
        layout = self._layout
        if layout.numbered:
            return True
        if layout.width == 1:
            return len(cells) > 1
        if len(cells) == layout.width:
            if layout.separator:
                return line.startswith(b"# ") and len(cells[0].rstrip()) > 1
            if layout.tag is None or TAG.match(cells[layout.tag]) or cells[layout.tag].isupper():
                return False
        return bool(_COMMENT.match(line))

    def _finish(self, sentence: _Sentence) -> Row | BadRow:
        if sentence.fault:
            return BadRow(self.name, sentence.fault[0], "line", sentence.fault[1], excerpt(sentence.raw))
        values = dict(zip(self._names, (sentence.words, sentence.tags), strict=True))
        fields = {role: values[name] for role, name in self.selection.fields.items()}
        cells = {name: values[name] for name in self.selection.cells}
        held_bytes = ROW_BYTES + getsizeof(cells) + weigh(sentence.words)
        held_bytes += getsizeof(sentence.tags) + weigh(list(sentence.distinct_tags))
        return Row(self.name, sentence.line, "line", fields, cells, held_bytes)
