"""CoNLL: a word a line, and a blank line or a new id after each sentence. A sentence is a row."""

import codecs
import re
from collections.abc import Iterator
from sys import getsizeof
from typing import Any, Final

from memfit.tables.cost import ROW_BYTES, VALUE_BYTES, Limits, excerpt, release, tidy, weigh
from memfit.tables.formats.conll_columns import NOT_A_WORD, TAG, chosen_columns
from memfit.tables.formats.conll_layout import DOCUMENT_START, find_layout
from memfit.tables.formats.lines import TooLong, whole_lines
from memfit.tables.formats.text_input import NOT_UTF8, TextInput, TextTable
from memfit.tables.kinds import kind_of
from memfit.tables.rows import LARGE_ROW_AHEAD, BadRow, LargeRowAhead, ReadOptions, Row
from memfit.tables.table import Item

_WORDS: Final = kind_of([""])
_EXCERPT_BYTES: Final = 16 << 10
_COMMENT: Final = re.compile(rb"#+(?:\Z|[^\t]*[ =])")
_SPACED_COMMENT: Final = re.compile(rb"#+ +[^\s,;|]")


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
    column_hint = ", which takes its number in CoNLL, from 1"

    def __init__(self, text: TextInput, options: ReadOptions) -> None:
        super().__init__(text, options)
        sample = text.sample
        chosen = chosen_columns(options.wanted) if sample.data.strip() else {}
        self._layout, columns = find_layout(sample, options)
        columns.chosen = chosen
        needs_tags = bool(options.wanted) and all(
            any(ask.role == "tags" for ask in alternative) for alternative in options.wanted
        )
        self._word, self._tags = columns.choose(self.name, needs_tags)
        self._ids, self._only_ids_end = columns.ids(self.name, self._word, self._tags)
        self._known_tags = set(columns.values[self._tags.place][:256] if self._tags else ())
        self._numbered = columns.is_numbered and self._word > 0
        # With nothing else to end a sentence, the count of its words starts again.
        is_unbroken = self._numbered and len(columns.starts) == 1 and not self._ids
        self._first_number = columns.values[0][0] if is_unbroken and columns.values[0][0] in b"01" else None
        self._names = [chosen[role].column if role in chosen else role for role in ("tokens", "tags")]
        self.columns = dict.fromkeys(self._names[: 2 if self._tags else 1], _WORDS)
        if sample.complete and not sample.data.strip():
            self.columns = {}
        if line := self._layout.heading_line:
            text.note(f"{self.name}: line {line} names the columns, and the words start below it")

    def rows(self, large_row_bytes: int, start: int = 0) -> Iterator[Item]:
        limits = Limits(self.options.max_row_bytes, large_row_bytes)
        ordinary_cost, max_cost = limits.ordinary_held_bytes, limits.max_held_bytes
        lines = whole_lines(
            self.text.chunks(), self.text.line_ends, limits.ordinary_bytes(1), limits.max_row_bytes
        )
        layout, sentence, number = self._layout, _Sentence(), 0
        ids = dict.fromkeys(self._ids, 0)
        for line in lines:
            if isinstance(line, LargeRowAhead):
                yield line
                continue
            number += 1
            if number <= layout.heading_line:
                continue
            if isinstance(line, TooLong):
                sentence.raw += line.start.encode()[: max(0, _EXCERPT_BYTES - len(sentence.raw))]
                too_much = limits.too_long
            else:
                cells, ends = self._read(line, ids)
                if ends:
                    if not sentence.reported and (sentence.words or sentence.fault):
                        yield self._finish(sentence)
                        if type(line) is not bytes:  # the announcement of this line went to that sentence
                            yield LARGE_ROW_AHEAD
                    sentence = _Sentence()
                if cells is None or sentence.reported:
                    continue
                size_bytes, too_much = len(line), limits.too_long
                if sentence.size_bytes + size_bytes <= limits.max_row_bytes:
                    self._add(sentence, number, line, cells)
                    del cells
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

    def _read(self, line: bytes | bytearray, ids: dict[int, int]) -> tuple[list[Any] | None, bool]:
        """The line's cells, if it is a word's; and whether the sentence before it has ended."""
        layout = self._layout
        if not layout.has_text(line):
            return None, not self._only_ids_end
        if (
            line[0] == 0xEF and line.startswith(codecs.BOM_UTF8) and line[3:4].strip()
        ):  # files joined with cat
            line = line[3:]
        if line == layout.heading or line.startswith(DOCUMENT_START):
            return None, True
        cells = layout.cells(line)
        if line[0] == 35 and self._is_comment(line, cells):
            return None, False
        ends = cells[0] == self._first_number
        if ids and len(cells) == layout.width:
            for place, before in ids.items():
                if id_ := cells[place].strip():  # it may stand on only the first word
                    ids[place] = hash(bytes(id_))
                    ends |= ids[place] != before
            if cells[self._word] == DOCUMENT_START:
                return None, True
        return cells, ends

    def _add(self, sentence: _Sentence, number: int, line: bytes | bytearray, cells: list[Any]) -> None:
        layout, tags = self._layout, self._tags
        sentence.line = sentence.line or number
        sentence.size_bytes += len(line) + 1
        if len(sentence.raw) < _EXCERPT_BYTES:
            sentence.raw += line[:_EXCERPT_BYTES]
            sentence.raw.append(10)
        if sentence.fault:
            return
        if len(cells) != layout.width or (tags and not cells[tags.place].strip()):
            count = "more" if len(cells) > layout.width else "fewer"
            reason = f"it has {count} columns than the {layout.width} of the lines around it: repair it"
            sentence.fault = number, reason
            return
        if self._numbered and not cells[0].isdigit() and NOT_A_WORD.match(cells[0]):
            return
        if layout.quoted and b'\\"' in line and layout.is_misquoted(line):
            sentence.fault = number, "a backslash comes before a quote in it: give --escape-char '\\'"
            return
        release(line)
        try:
            word = cells[self._word].decode()
            word = word.strip(" ") or word
            if tags:
                cell = cells[tags.place].strip()
                tag = (tags.tag(cell) if tags.key else cell).decode()
                if tag not in sentence.distinct_tags:
                    sentence.cost_bytes += VALUE_BYTES + tag.__sizeof__()
                sentence.tags.append(sentence.distinct_tags.setdefault(tag, tag))
        except UnicodeDecodeError:
            sentence.fault = number, NOT_UTF8
            return
        sentence.words.append(word)
        sentence.cost_bytes += word.__sizeof__() + 36  # two list slots, and the allocator's rounding

    def _is_comment(self, line: bytes | bytearray, cells: list[Any]) -> bool:
        """`# O`, `##ing O` and `#tbt B-event` are words; `# text = ...` and `## doc-1` are comments."""
        layout = self._layout
        if self._numbered:
            return True
        if layout.width == 1:
            return len(cells) > 1
        if len(cells) == layout.width:
            tag = cells[self._tags.place].strip() if self._tags else b"O"
            if layout.separator:
                return bool(_SPACED_COMMENT.match(line)) or (b" " in tag and not tag.isupper())
            if TAG.match(tag) or tag.isupper() or tag in (b"-", b"_") or bytes(tag) in self._known_tags:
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
